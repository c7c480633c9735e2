"""The parts that hold a model's matrices. Each may hold only one rank's share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from .._binding import Tensor
from ..devices import Ranks
from ..ops.gpu.for_layers import rescale
from ._part import Part, Sections, Start, Weight

# A matrix product, and its bias if it has one. The op that reads the product adds the bias.
Projection: TypeAlias = tuple[Tensor, Tensor | None]


def with_bias(projection: Projection) -> Tensor:
    """For an op that cannot add the bias itself."""
    product, bias = projection
    return product if bias is None else rescale(product, bias)


class _Product(Part):
    weight: Any

    def __init__(self, ranks: Ranks, weight: Weight) -> None:
        super().__init__()
        self.ranks = ranks
        self.add_weight("weight", weight)

    def multiply(self, x: Tensor) -> Tensor:
        return self.weight.multiply(x)


class Linear(_Product):
    """The weight is [in, out], as in `paddle.nn.Linear`.

    Args:
        columns: The outputs that this rank computes. If None, the ranks share the inputs evenly,
            and their products are summed.
    """

    bias: Tensor | None

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: str,
        start: Start,
        ranks: Ranks,
        *,
        has_bias: bool,
        columns: Sequence[range] | None = None,
        sections: Sections | None = None,
    ) -> None:
        spans, axis = (columns, 1) if columns else ([ranks.share_of(shape[0])], 0)
        super().__init__(ranks, Weight(shape, dtype, start, spans, axis, 1, sections))
        self.is_summed = columns is None
        bias = Weight(shape[1:], dtype, spans=columns, sections=sections)
        self.add_weight("bias", bias if has_bias else None)

    def forward(self, x: Tensor) -> Projection:
        product = self.multiply(x)
        return self.ranks.sum(product) if self.is_summed else product, self.bias


class Table(_Product):
    """A row for each token or position, shared evenly by the ranks. A head multiplies by it."""

    def __init__(
        self, shape: tuple[int, int], dtype: str, start: Start, ranks: Ranks, is_exact: bool = False
    ) -> None:
        rows = ranks.share_of(shape[0])
        weight = Weight(shape, dtype, start, [rows], output_axis=0, is_exact=is_exact)
        super().__init__(ranks, weight)
        self.first_id = rows.start

    def look_up(self, ids: Tensor) -> Tensor:
        return self.weight.look_up(ids, self.first_id)

    def forward(self, ids: Tensor) -> Tensor:
        return self.ranks.sum(self.look_up(ids))


class Stack(Part):
    """A matrix for each expert, [experts, outputs, inputs]."""

    weight: Any

    def __init__(
        self, shape: tuple[int, int, int], dtype: str, start: Start, spans: list[range], axis: int
    ) -> None:
        super().__init__()
        self.add_weight("weight", Weight(shape, dtype, start, spans, axis, output_axis=-2))

    def stored(self) -> Tensor:
        return self.weight.stored
