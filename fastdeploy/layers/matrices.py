"""The two layers that hold a model's matrices. Each may hold only one rank's share.

On the CPU their products are ours, which give a row the same bits in any batch. A GPU, a gradient
and a traced program get Paddle's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import paddle

from .._binding import Tensor
from ..distributed.ranks import Ranks
from ..ops.gpu import embedding_gather
from ..ops.gpu.for_layers import linear, panel_rows
from .holder import Holder, Share

# A matrix product, and its bias if it has one. The op that reads the product adds the bias.
Projection: TypeAlias = tuple[Tensor, Tensor | None]


class _Matrix(Holder):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    def _multiply(self, x: Tensor, transposed: bool) -> Tensor:
        weight, panels = self.peek("weight"), self.panels
        if not self._is_inference(x, weight) or not (panels or _is_cpu_float(weight)):
            return paddle.matmul(x, self.weight, transpose_y=transposed)
        if x.ndim != 2:
            rows = self._multiply(x.reshape([-1, x.shape[-1]]), transposed)
            return rows.reshape([*x.shape[:-1], rows.shape[1]])
        if panels:
            return linear(x, panels.tensor, panels.outputs)
        return linear(x, weight, weight.shape[not transposed], transposed=transposed)

    def _is_inference(self, *tensors: Tensor) -> bool:
        if all(tensor.stop_gradient for tensor in tensors) or not paddle.is_grad_enabled():
            return paddle.in_dynamic_mode()
        if self.ranks.size > 1:
            raise NotImplementedError("a layer that is split over ranks has no gradient")
        return False


def _is_cpu_float(weight: Tensor) -> bool:
    return weight.place.is_cpu_place() and weight.dtype == paddle.float32


class Linear(_Matrix):
    """The weight is [in, out], as in `paddle.nn.Linear`.

    Args:
        columns: The outputs that this rank computes. If None, the ranks share the inputs evenly,
            and their products are summed.
    """

    def __init__(
        self,
        shape: list[int],
        dtype: str,
        initializer: Any,
        ranks: Ranks,
        *,
        has_bias: bool,
        columns: Sequence[range] | None = None,
    ) -> None:
        super().__init__(ranks)
        self.is_summed = columns is None
        share = Share(1, columns) if columns else Share(0, [ranks.share_of(shape[0])])
        self.add_matrix(shape, 1, dtype, initializer, share)
        if has_bias:
            self.add_weight("bias", shape[1:], dtype, share=Share(0, columns) if columns else None)
        else:
            self.bias = None

    def forward(self, x: Tensor) -> Projection:
        product = self._multiply(x, transposed=False)
        return self.ranks.sum(product) if self.is_summed else product, self.peek("bias")


class Table(_Matrix):
    """A row for each token or position. Ranks share the rows evenly."""

    def __init__(self, shape: list[int], dtype: str, initializer: Any, ranks: Ranks) -> None:
        super().__init__(ranks)
        self.rows = ranks.share_of(shape[0])
        self.add_matrix(shape, 0, dtype, initializer, Share(0, [self.rows]))

    def forward(self, ids: Tensor) -> Tensor:
        weight, panels = self.peek("weight"), self.panels
        if self._is_inference(weight) and panels and ids.ndim == 1:
            rows = panel_rows(ids, panels.tensor, panels.outputs, self.rows.start)
        else:
            is_plain = not panels and paddle.in_dynamic_mode()
            rows = embedding_gather(ids, weight if is_plain else self.weight, self.rows.start)
        return self.ranks.sum(rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """As a head: each of this rank's rows times each row of `hidden`."""
        return self._multiply(hidden, transposed=True)
