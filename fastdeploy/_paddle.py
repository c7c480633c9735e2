"""The Paddle binding. Importing this registers the custom ops."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import paddle
from paddle.base.framework import OpProtoHolder, in_dygraph_mode
from paddle.base.layer_helper import LayerHelper
from paddle.framework import in_dynamic_or_pir_mode
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from fastdeploy._native import build


def installed_paddle() -> str:
    distribution = "paddlepaddle-gpu" if paddle.is_compiled_with_cuda() else "paddlepaddle"
    return f"{distribution} {paddle.version.full_version}"


def _load() -> ModuleType:
    # Paddle's C++ interface changes with each release, and a mismatch would crash, not raise.
    if installed_paddle() != build.PADDLE:
        raise ImportError(
            f"fastdeploy-ops was built for {build.PADDLE or 'use without Paddle'}, but this is "
            f"{installed_paddle()}. To rebuild it, in its source folder run:\n"
            "    pip install scikit-build-core pybind11 cmake ninja && "
            "pip install --no-build-isolation --force-reinstall --no-deps ."
        )
    module = importlib.import_module("fastdeploy_native.paddle_ops")
    load_op_meta_info_and_register_op(module.__file__)
    return module


_module = _load()
_TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)


def call(op: str, values: tuple[Any, ...]) -> list[Any]:
    if in_dygraph_mode():
        return _module.call(op, values)
    return call_custom_op(op, values)


def call_custom_op(op: str, values: tuple[Any, ...]) -> list[Any]:
    """Runs the op through Paddle's custom-op machinery, or adds it to the program being traced."""
    inputs, attributes, num_outputs = _module.split(op, values, _TENSOR_TYPES)
    name = _module.CUSTOM_OP_PREFIX + op
    if in_dynamic_or_pir_mode():
        return paddle._C_ops._run_custom_op(name, *inputs, *attributes)[:num_outputs]
    return _append_legacy_op(name, inputs, attributes, num_outputs)


def _append_legacy_op(
    name: str, inputs: list[Any], attributes: list[Any], num_outputs: int
) -> list[Any]:
    """Adds the op to a program of Paddle 2's kind, which takes everything by name."""
    proto = OpProtoHolder.instance().get_op_proto(name)
    helper = LayerHelper(name)
    given = {
        slot.name: value
        for slot, value in zip(proto.inputs, inputs, strict=True)
        if value is not None
    }
    outputs = {
        slot.name: helper.create_variable(dtype="float32") for slot in proto.outputs[:num_outputs]
    }
    written = {
        slot.name: given[source]
        for slot in proto.outputs[num_outputs:]
        if (source := slot.name.replace("_written", "")) in given
    }
    # Paddle lists attributes of its own after ours.
    named = {slot.name: value for slot, value in zip(proto.attrs, attributes, strict=False)}
    helper.append_op(type=name, inputs=given, outputs=outputs | written, attrs=named)
    return list(outputs.values())
