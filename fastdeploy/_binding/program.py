"""Records a function of our ops, to run it as one call. See csrc/core/program.h."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from .dispatch import Tensor, bindings
from .native import dlpack


@dataclass(eq=False)
class _Symbol:
    """Stands for a tensor while a function is recorded. Anything but our ops refuses it."""

    steps: list[tuple[str, tuple[Any, ...], list[_Symbol]]]
    # If it is some columns of another: that one, the first of them, and their shape.
    part_of: tuple[_Symbol, int, tuple[int, ...]] | None = None
    shape = (-1,)  # a program serves any number of rows


def columns(x: Tensor, first: int, *shape: int) -> Tensor:
    """The elements of each row of `x` from `first` on, as [rows, *shape]. It need not be a copy."""
    if isinstance(x, _Symbol):
        whole, start, _ = x.part_of or (x, 0, None)
        return _Symbol(x.steps, (whole, start + first, shape))
    return x.reshape([x.shape[0], -1])[:, first : first + math.prod(shape)].reshape([-1, *shape])


def _record(op: str, values: tuple[Any, ...]) -> list[_Symbol]:
    steps = values[0].steps
    outputs = [_Symbol(steps) for _ in range(dlpack.num_outputs(op))]
    steps.append((op, values, outputs))
    return outputs


bindings[_Symbol] = _record


def record(
    runtime: Any, function: Callable[..., Sequence[Tensor]], input_names: Sequence[str]
) -> Any:
    """`function(**inputs)` as a program of `runtime`, for inputs of any sizes.

    The function returns outputs of ops, in the order in which it made them. The program keeps the
    other tensors that it used. An op whose first argument is one of those runs just once, here.
    """
    steps: list[tuple[str, tuple[Any, ...], list[_Symbol]]] = []
    inputs = {name: _Symbol(steps) for name in input_names}
    results = function(**inputs)
    arguments = (value for _, values, _ in steps for value in values)
    kept = {id(v): v for v in arguments if not isinstance(v, _Symbol | Number | None)}
    outputs = [symbol for *_, made in steps for symbol in made]
    numbers = {id(v): n for n, v in enumerate([*kept.values(), *inputs.values(), *outputs])}

    def source(value: Any) -> Any:
        whole, first, shape = getattr(value, "part_of", None) or (value, 0, None)
        return (numbers[id(whole)], first, shape) if id(whole) in numbers else value

    calls = [(op, tuple(map(source, values))) for op, values, _ in steps]
    steps.clear()  # its symbols refer back to it, which would keep the tensors alive
    return runtime.record(
        tuple(kept.values()), len(inputs), calls, [numbers[id(each)] for each in results]
    )
