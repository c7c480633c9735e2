"""An op as PyTorch declares it, and the shapes that it gives a tracer. Both come from the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from .native import Parameter, dlpack, parameters_of

_UNKNOWN = -1  # a size that depends on the tensors' contents


class Schema:
    """A parameter that takes a tensor or a number becomes two arguments, NAME and NAME_scalar.

    Exported programs store these arguments.
    """

    def __init__(self, op: str) -> None:
        self.op, self.parameters = op, parameters_of(op)
        self.num_outputs = dlpack.num_outputs(op)
        self.draws_seeds = any(parameter.name == "seed" for parameter in self.parameters)

    @property
    def text(self) -> str:
        arguments = [argument for each in self.parameters for argument in _declare(each)]
        arguments += ["Tensor? nonce"] * self.draws_seeds
        outputs = ", ".join(["Tensor"] * self.num_outputs)
        return f"({', '.join(arguments)}) -> {outputs if self.num_outputs == 1 else f'({outputs})'}"

    def to_arguments(self, values: Sequence[Any]) -> list[Any]:
        arguments: list[Any] = []
        for parameter, value in zip(self.parameters, values, strict=True):
            if not (parameter.takes_tensor and parameter.scalar):
                arguments.append(value)
            else:
                arguments += [value, 0] if isinstance(value, torch.Tensor) else [None, value]
        if self.draws_seeds:
            arguments.append(_nonce(values[0].device))
        return arguments

    def to_values(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        values, rest = [], iter(arguments)
        for parameter in self.parameters:
            value = next(rest)
            scalar = next(rest) if parameter.takes_tensor and parameter.scalar else None
            values.append(scalar if value is None else value)
        return tuple(values)

    def to_result(self, outputs: list[torch.Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def fake_result(self, *arguments: Any) -> Any:
        values = self.to_values(arguments)
        # A flag may stay on the CPU when the other tensors are on a GPU.
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        like = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
        specs = _infer_symbolically(self.op, values)
        if any(_is_unknown(size) for _, shape in specs for size in shape):
            count = torch.library.get_ctx().new_dynamic_size()  # of tokens, in every op
            specs = [(d, [count if _is_unknown(n) else n for n in shape]) for d, shape in specs]
        return self.to_result([like.new_empty(s, dtype=getattr(torch, d)) for d, s in specs])


def _nonce(device: torch.device) -> torch.Tensor | None:
    """Tracers merge calls with equal arguments, even of an op that is marked as random."""
    if is_compiling():  # which never takes two results of `empty` to be equal
        return torch.empty(0, device=device)
    # TorchScript does, so it gets a draw of no numbers, which leaves the generator as it is.
    return torch.rand(0, device="cpu") if torch.jit.is_tracing() else None


def _declare(parameter: Parameter) -> list[str]:
    name, maybe = parameter.name, "?" * parameter.takes_none
    tensor = f"Tensor({name}!)" if parameter.is_written else "Tensor"
    scalar = "SymInt" if parameter.scalar == "int" else parameter.scalar
    if parameter.takes_tensor and scalar:
        return [f"{tensor}? {name}", f"{scalar}{maybe} {name}_scalar"]
    return [f"{scalar or tensor}{maybe} {name}"]


def _is_unknown(size: Any) -> bool:
    return isinstance(size, int) and size == _UNKNOWN


def _infer_symbolically(op: str, values: Sequence[Any]) -> list[tuple[str, list[Any]]]:
    """Each output's dtype and shape, where sizes and ints may be symbols.

    The op's shape rule knows only numbers. So each symbol in turn is moved by a large step. A size
    that moves by the same step follows that symbol. One that moves otherwise, such as half a width,
    fixes the symbol at its present value, and another value compiles the program again.
    """
    base, step = 2, 1 << 20
    numbers: list[Any] = []  # every size and scalar, in one list
    layout: list[tuple[str | None, slice]] = []
    for value in values:
        is_tensor = isinstance(value, torch.Tensor)
        own = list(value.shape) if is_tensor else [value]
        dtype = str(value.dtype).removeprefix("torch.") if is_tensor else None
        layout.append((dtype, slice(len(numbers), len(numbers) + len(own))))
        numbers += [0.0 if isinstance(each, torch.SymFloat) else each for each in own]

    def infer(moved: int | None = None) -> list[tuple[str, list[Any]]]:
        known = [
            base + step * (at == moved) if isinstance(number, torch.SymInt) else number
            for at, number in enumerate(numbers)
        ]
        described = ((dtype, known[span]) if dtype else known[span.start] for dtype, span in layout)
        return dlpack.infer(op, tuple(described))

    def shifts(at: int) -> list[list[int]]:
        pairs = zip(infer(), infer(at), strict=True)
        return [[b - a for a, b in zip(old, new, strict=True)] for (_, old), (_, new) in pairs]

    def is_followed_exactly(at: int) -> bool:
        try:
            return all(shift in (0, step) for output in shifts(at) for shift in output)
        except ValueError:  # the rule has a limit for this number
            return False

    symbols = [at for at, number in enumerate(numbers) if isinstance(number, torch.SymInt)]
    while fixed := [at for at in symbols if not is_followed_exactly(at)]:
        numbers[fixed[-1]] = int(numbers[fixed[-1]])
        symbols.remove(fixed[-1])

    specs = infer()
    for at in symbols:
        for (_, shape), output in zip(specs, shifts(at), strict=True):
            for dim, shift in enumerate(output):
                if shift:
                    shape[dim] += numbers[at] - base
    return specs
