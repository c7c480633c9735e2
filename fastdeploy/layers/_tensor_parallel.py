"""An embedding whose ranks each hold a block of rows, and all look up the same ids."""

from __future__ import annotations

import contextlib

from paddle.base.framework import EagerParamBase

from .._binding import Tensor
from ..distributed import collectives
from ..distributed.agreement import Agreement, describe
from ..distributed.pieces import chunk, copy, pad_rows
from ..distributed.shares import Share
from ..distributed.split_layer import SplitLayer
from ..ops.gpu.lookup_gradient import apply_linear, gather, needs_gradient
from ._weights import Weights


class TensorParallelEmbedding(SplitLayer):
    """The layer of this name in text-generation-inference, on Paddle.

    Args:
        prefix: The table is `<prefix>.weight`, [V, D] in float32, float16 or bfloat16.
        weights: A `Weights`, or anything with its `get_shape`, `get_partial_sharded` and
            `process_group`.
        reduce: Whether to sum the ranks' results, so that each has the whole. If not, the layer
            never communicates.

    Attributes:
        min_id, max_id: This rank holds the ids from `min_id` up to, but not including, `max_id`.
        weight: Their rows, then one zero row that gets no gradient.
        null_idx: The index of the zero row.
    """

    def __init__(self, prefix: str, weights: Weights, reduce: bool = True) -> None:
        super().__init__()
        self.process_group = weights.process_group
        self.reduce = reduce
        with self._agreement() if self._is_summed else contextlib.nullcontext() as agreement:
            rows, share = _read_block(f"{prefix}.weight", weights, agreement)
        (span,) = share.spans
        self.min_id, self.max_id, self.null_idx = span.start, span.stop, len(span)
        self.weight = EagerParamBase.from_tensor(pad_rows(rows.detach(), len(span) + 1))
        group = getattr(self.process_group, "paddle_group", None)
        self.hold("weight", share, self.process_group.size(), group)

    def forward(self, ids: Tensor) -> Tensor:
        """`ids.shape + [D]`. An id that no rank holds, a negative one too, gives a zero row."""
        return self._summed_rows(ids) if self._is_summed else self._own_rows(ids)

    @property
    def _is_summed(self) -> bool:
        return self.reduce and self.process_group.size() > 1

    def _own_rows(self, ids: Tensor) -> Tensor:
        # `max_id` is the one id that lands on the zero row.
        return gather(ids, self.weight, self.min_id, padding_idx=self.max_id)

    def _summed_rows(self, ids: Tensor) -> Tensor:
        with self._agreement() as agreement:
            rows = self._own_rows(ids)
            # Different ids would be summed into rows of nobody's, with no other sign.
            agreement.require_same(ids=describe(ids))
        group = self._paddle_group()
        if not needs_gradient(rows):
            return collectives.all_reduce(rows, group)
        # Every rank computes the same loss from the sum, so each already has the whole gradient.
        # Autograd refuses a write to a tensor that passes through it, hence the copies.
        return apply_linear(rows, lambda part: collectives.all_reduce(copy(part), group), copy)

    def _paddle_group(self) -> collectives.Group:
        group = getattr(self.process_group, "paddle_group", None)
        if collectives.size(group) != self.process_group.size():
            raise ValueError(
                f"TensorParallelEmbedding: cannot sum over {self.process_group.size()} ranks, "
                f"since paddle.distributed has {collectives.size(group)}. Launch that many and "
                "call init_parallel_env, or pass reduce=False"
            )
        return group

    def _agreement(self) -> Agreement:
        return Agreement("TensorParallelEmbedding", self._paddle_group())


def _read_block(name: str, weights: Weights, agreement: Agreement | None) -> tuple[Tensor, Share]:
    shape = list(weights.get_shape(name))
    if len(shape) != 2:
        raise ValueError(f"TensorParallelEmbedding: {name} must be [V, D], got {shape}")
    span = chunk(shape[0], weights.process_group.size(), weights.process_group.rank())
    rows = weights.get_partial_sharded(name, dim=0)
    if list(rows.shape) != [len(span), shape[1]]:
        raise ValueError(
            f"TensorParallelEmbedding: this rank's block of {name} must be "
            f"{[len(span), shape[1]]}, got {list(rows.shape)}"
        )
    if agreement is not None:
        agreement.require_same(shape=shape, dtype=rows.dtype)
    return rows, Share(tuple(shape), 0, (span,), padding=1)
