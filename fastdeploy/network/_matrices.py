"""The parts that hold a model's matrices. Each may hold only one rank's share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from .._binding import Tensor
from ..devices import Device, Ranks
from ..ops.gpu import embedding_gather, linear
from ..ops.gpu.for_layers import panel_linear, panel_rows, rescale
from ._panels import from_panels, to_panels
from ._part import Part, Sections, Start, Weight

# A matrix product, and its bias if it has one. The op that reads the product adds the bias.
Projection: TypeAlias = tuple[Tensor, Tensor | None]

# On a GPU, a product of more rows than this is bound by arithmetic, and goes to the framework.
# A recorded program has only our ops, whatever its number of rows.
MOST_OWN_ROWS = 64


def with_bias(projection: Projection) -> Tensor:
    """For an op that cannot add the bias itself."""
    product, bias = projection
    return product if bias is None else rescale(product, bias)


class Matrix:
    """[outputs, inputs], or a stack of such, stored as the device's product reads it fastest.

    The CPU keeps 16-bit values in 16 bits, and always computes in float32. A GPU uses `dtype`.
    """

    def __init__(self, by_output: NDArray[Any], device: Device, dtype: str) -> None:
        self.shape, self._device, self._dtype = by_output.shape, device, dtype
        if device.is_gpu:
            self.tensor = device.upload(by_output, dtype)
        else:
            self.tensor = device.wrap(to_panels(by_output))

    def __reduce__(self) -> tuple[Any, ...]:
        return Matrix, (self.read(), self._device, self._dtype)

    def read(self) -> NDArray[Any]:
        stored = self._device.download(self.tensor)
        return stored if self._device.is_gpu else from_panels(stored, self.shape[-2])

    def multiply(self, x: Tensor) -> Tensor:
        if not self._device.is_gpu:
            return panel_linear(x, self.tensor, self.shape[0])
        if x.shape[0] > MOST_OWN_ROWS:
            return self._device.multiply_on_gpu(x, self.tensor)
        return linear(x, self.tensor, transposed=True)

    def look_up(self, ids: Tensor, first_id: int) -> Tensor:
        if self._device.is_gpu:
            return embedding_gather(ids, self.tensor, first_id)
        return panel_rows(ids, self.tensor, self.shape[0], first_id)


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

    def __init__(self, shape: tuple[int, int], dtype: str, start: Start, ranks: Ranks) -> None:
        rows = ranks.share_of(shape[0])
        super().__init__(ranks, Weight(shape, dtype, start, [rows], output_axis=0))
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
        return self.weight.tensor
