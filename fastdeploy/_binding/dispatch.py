"""Sends a call to the binding for its tensors' framework."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from .frameworks import FRAMEWORKS
from .imports import when_imported
from .native import FORMS, build, dlpack

# A paddle.Tensor, or a NumPy, PyTorch or CuPy array. An op returns the kind that it was given.
Tensor: TypeAlias = Any

Binding: TypeAlias = Callable[[str, tuple[Any, ...]], list[Tensor]]

bindings: dict[type, Binding] = {}


def call(op: str, *values: Any) -> list[Tensor]:
    """Runs a compiled op on one value for each of its parameters, and returns its outputs."""
    if op in FORMS:
        op, values = _shortest_form(op, values)
    binding = bindings.get(type(values[0])) or _find_binding(op, type(values[0]))
    return binding(op, values)


def _shortest_form(op: str, values: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Of an op that has gained parameters: see RegisterOp in csrc/core/op.h."""
    for form, count in FORMS[op]:
        for value in values[count:]:
            if value is not None:
                break
        else:
            return form, values[:count]
    return op, values


def _find_binding(op: str, tensor_type: type) -> Binding:
    for base in tensor_type.__mro__:
        package = base.__module__.partition(".")[0]
        if package == "paddle":
            return bindings.setdefault(tensor_type, _paddle_binding())
        if package == "torch" and base.__name__ == "Tensor":
            return bindings.setdefault(tensor_type, _torch_binding())
        if package in FRAMEWORKS and base is (framework := FRAMEWORKS[package]()).array_type:
            return bindings.setdefault(tensor_type, dlpack.Binding(framework).call)
    raise TypeError(
        f"{op}: the first argument must be a Paddle, NumPy, PyTorch or CuPy tensor, "
        f"got {tensor_type.__name__}"
    )


def _paddle_binding() -> Binding:
    from . import paddle_hooks, paddle_ops

    paddle_hooks.trace_as_one_op(call)
    paddle_hooks.install()
    return paddle_ops.call


def _torch_binding() -> Binding:
    if (version := sys.modules["torch"].__version__) < (2, 7):
        raise ImportError(f"fastdeploy-ops needs PyTorch 2.7 or later, but this is {version}")
    from . import torch_ops

    # Entered ahead of any call, since torch.compile would compile again after this table changed.
    bindings.update(dict.fromkeys(torch_ops.PLAIN_TYPES, torch_ops.call))
    return torch_ops.call


def keep_from_rewriting(wrapper: Callable[..., Any]) -> None:
    """Paddle's `to_static` would rewrite it, and lose its decorators and keyword defaults."""
    if build.PADDLE and (hasattr(wrapper, "__wrapped__") or wrapper.__kwdefaults__):
        when_imported("paddle", lambda: sys.modules["paddle"].jit.not_to_static(wrapper))


# An exported program needs its framework to know the ops before any wrapper is called.
when_imported("torch", _torch_binding)
if build.PADDLE:
    when_imported("paddle", _paddle_binding)
