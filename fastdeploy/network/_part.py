"""The node that a model is a tree of."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .._binding import Tensor


class Start(NamedTuple):
    """A new model's values for a weight: `then` of a distribution with these two parameters."""

    kind: Literal["constant", "normal", "uniform"] = "constant"
    first: float = 0.0
    second: float = 0.0
    then: Callable[[Tensor], Tensor] | None = None


ZEROS, ONES = Start(), Start(first=1.0)


class Sections(NamedTuple):
    """The outputs of a fused projection, such as queries, keys and values, one after the other."""

    sizes: Sequence[int]
    heads: int = 1  # by which a checkpoint may interleave them


@dataclass(frozen=True)
class Weight:
    """A weight as a state dict has it, when one rank holds it all.

    Attributes:
        spans: The runs along `axis` that this rank holds. None is all of it.
        output_axis: For a matrix, the axis that runs over its product's outputs. In a stack of
            matrices it is -2.
        sections: For a checkpoint that stores them apart. If None, they are of one size.
        is_exact: A matrix that the CPU's bfloat16 products leave alone.
    """

    shape: tuple[int, ...]
    dtype: str
    start: Start = ZEROS
    spans: Sequence[range] | None = None
    axis: int = 0
    output_axis: int | None = None
    sections: Sections | None = None
    is_exact: bool = False


class Part:
    """Its attributes are settings, weights and other parts, and its `forward` uses only those.

    So the same `forward` serves a Paddle layer that has those attributes. The methods that walk
    the tree have the names of Paddle's for that reason.
    """

    forward: Callable[..., Any]

    def __init__(self) -> None:
        self.weights: dict[str, Weight] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self.forward(*arguments)

    def add_weight(self, name: str, weight: Weight | None) -> None:
        """The attribute is None until the model is loaded, and for a weight that it lacks."""
        setattr(self, name, None)
        if weight:
            self.weights[name] = weight

    def settings(self) -> dict[str, Any]:
        """The attributes that are neither weights nor parts."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in self.weights and not isinstance(value, Part | list)
        }

    def children(self) -> Iterator[Any]:
        return (value for value in vars(self).values() if isinstance(value, Part))

    def named_sublayers(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in vars(self).items():
            named = enumerate(value) if isinstance(value, list) else [(None, value)]
            for index, part in named:
                if isinstance(part, Part):
                    path = prefix + (name if index is None else f"{name}.{index}")
                    yield path, part
                    yield from part.named_sublayers(f"{path}.")
