"""Sends a call to the binding for its tensors' framework."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any, TypeAlias

from ._frameworks import FRAMEWORKS
from ._native import build, dlpack

# A paddle.Tensor, or a NumPy, PyTorch or CuPy array. An op returns the kind that it was given.
Tensor: TypeAlias = Any

Binding: TypeAlias = Callable[[str, tuple[Any, ...]], list[Tensor]]

bindings: dict[type, Binding] = {}


def call(op: str, *values: Any) -> list[Tensor]:
    """Runs a compiled op on one value for each of its parameters, and returns its outputs."""
    binding = bindings.get(type(values[0])) or _find_binding(op, type(values[0]))
    return binding(op, values)


def _find_binding(op: str, tensor_type: type) -> Binding:
    for base in tensor_type.__mro__:
        package = base.__module__.partition(".")[0]
        if package == "paddle":
            return bindings.setdefault(tensor_type, _paddle_binding())
        if package in FRAMEWORKS and base is (framework := FRAMEWORKS[package]()).array_type:
            return bindings.setdefault(tensor_type, dlpack.Binding(framework).call)
    raise TypeError(
        f"{op}: the first argument must be a Paddle, NumPy, PyTorch or CuPy tensor, "
        f"got {tensor_type.__name__}"
    )


def _paddle_binding() -> Binding:
    from . import _paddle, _paddle_program

    _paddle_program.trace_as_one_op(call)
    return _paddle.call


def keep_from_rewriting(wrapper: Callable[..., Any]) -> None:
    """Paddle's `to_static` would rewrite it, and lose its decorators and keyword defaults."""
    if _USES_PADDLE and (hasattr(wrapper, "__wrapped__") or wrapper.__kwdefaults__):
        importlib.import_module("paddle").jit.not_to_static(wrapper)


_USES_PADDLE = bool(build.PADDLE and importlib.util.find_spec("paddle"))
# An exported program needs the custom ops before any wrapper is called.
if _USES_PADDLE:
    _paddle_binding()
