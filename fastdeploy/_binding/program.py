"""Records a function of our ops, to run it as one call. See csrc/core/program.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import paddle_ops
from .dispatch import Tensor, bindings
from .native import dlpack


@dataclass(eq=False)
class _Symbol:
    """Stands for a Paddle tensor while a function is recorded. Anything but our ops refuses it."""

    steps: list[tuple[str, tuple[Any, ...], list[_Symbol]]]
    ndim: int = 2  # known only for an input; an op's result counts as a row for each token
    stop_gradient = True

    def flatten(self, start_axis: int) -> _Symbol:
        """Nothing need move, since `linear` reads contiguous heads as rows."""
        assert start_axis == 1
        return self


def _record(op: str, values: tuple[Any, ...]) -> list[_Symbol]:
    steps = values[0].steps
    outputs = [_Symbol(steps) for _ in range(dlpack.num_outputs(op))]
    steps.append((op, values, outputs))
    return outputs


bindings[_Symbol] = _record


class Program:
    """`function(*inputs)`, which returns the result of its last op, for inputs of any sizes.

    It keeps the other tensors that the function used, and reads them anew at each call.
    """

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        steps: list[tuple[str, tuple[Any, ...], list[_Symbol]]] = []
        symbols = [_Symbol(steps, tensor.ndim) for tensor in inputs]
        result = function(*symbols)
        assert [result] == steps[-1][2]
        used = {id(v): v for _, values, _ in steps for v in values if paddle_ops.is_tensor(v)}
        self._kept = tuple(used.values())
        outputs = [symbol for *_, symbols_made in steps for symbol in symbols_made]
        numbers = {id(value): (n,) for n, value in enumerate([*symbols, *self._kept, *outputs])}
        calls = [(op, tuple(numbers.get(id(v), v) for v in values)) for op, values, _ in steps]
        self._compiled = paddle_ops.Program(len(symbols) + len(self._kept), calls)
        steps.clear()  # its symbols refer back to it, which would keep the tensors alive

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._compiled.run(inputs + self._kept)[0]
