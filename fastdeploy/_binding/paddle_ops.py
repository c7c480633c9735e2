"""The Paddle binding. Importing this registers the custom ops."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import paddle
from paddle.base.framework import in_dygraph_mode
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from . import paddle_bytecode, paddle_gradients, paddle_program
from .native import build


def installed_paddle() -> str:
    distribution = "paddlepaddle-gpu" if paddle.is_compiled_with_cuda() else "paddlepaddle"
    return f"{distribution} {paddle.version.full_version}"


def _load() -> ModuleType:
    # Paddle's C++ interface changes with each release, and a mismatch would crash, not raise.
    if installed_paddle() != build.PADDLE:
        raise ImportError(
            f"fastdeploy-ops was built for {build.PADDLE or 'use without Paddle'}, but this is "
            f"{installed_paddle()}. To rebuild it, run in its source folder, with pip or uv pip:\n"
            "    pip install scikit-build-core pybind11 cmake ninja\n"
            "    pip install --no-build-isolation --force-reinstall --no-deps ."
        )
    module = importlib.import_module("fastdeploy_native.paddle_ops")
    load_op_meta_info_and_register_op(module.__file__)
    return module


_module = _load()
runtime, is_unshared = _module.runtime, _module.is_unshared
_TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)
_PLACES, _running_bytecode = paddle_gradients.PLACES, paddle_bytecode.running
_is_grad_enabled = paddle.is_grad_enabled


def call(op: str, values: tuple[Any, ...]) -> list[Any]:
    if not in_dygraph_mode():
        name = _module.custom_op_name(op)
        return paddle_program.append(op, name, *_module.split(op, values, _TENSOR_TYPES))
    if _running_bytecode:
        paddle_bytecode.prepare_call(op, values)
    # Written out, since a call of a function would cost more than the check.
    for at in _PLACES[op]:
        if not getattr(values[at], "stop_gradient", True) and _is_grad_enabled():
            return paddle_gradients.mark(op, values, _module.call(op, values))
    return _module.call(op, values)
