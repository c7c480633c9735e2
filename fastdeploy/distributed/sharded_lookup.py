"""Lookup in a sharded table. Each rank brings its own ids, and gets their whole rows."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import paddle

from .._binding import Tensor
from ..ops.gpu import (
    embedding_gather,
    embedding_gather_backward,
    embedding_norms,
    embedding_renorm,
)
from ..ops.gpu.lookup_gradient import apply_linear, needs_gradient, without_padding
from . import collectives
from .agreement import Agreement
from .lookup_checks import check_ids, read_options
from .pieces import copy, cut, is_empty, join, reshape, spans
from .sharded_tensor import ShardedTensor
from .training import averaged


def sharded_lookup(
    ids: Tensor,
    weight: ShardedTensor,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    zero_padding: bool = False,
) -> Tensor:
    """`zero_padding` makes `padding_idx` give a zero row, as it does in Paddle's own layer."""
    layout, group, local = weight._layout, weight._group, weight.local
    with Agreement("embedding", group) as agreement:
        options = read_options(layout.shape[0], padding_idx, max_norm, norm_type)
        check_ids(ids, local, layout.shape[0])
        flat = copy(reshape(ids, [math.prod(ids.shape)])).astype("int64")
        agreement.require_same(
            weight=layout, dtype=local.dtype, training=needs_gradient(local), **options._asdict()
        )
        agreement.share(flat.shape[0])

    counts = [count for (count,) in agreement.shared]
    everyones = collectives.all_gather_rows(flat, counts, group)
    lookup = (_ByColumn if layout.dim else _ByRow)(weight, everyones, counts, options.padding_idx)
    if options.max_norm is not None and not is_empty(everyones):
        lookup.renorm(local, options.max_norm, options.norm_type)
    shape = [*ids.shape, layout.shape[1]]

    def agree(name: str, gradient: Tensor) -> None:
        # A rank that skipped this pass meets it with its next call, and both learn of it.
        with Agreement(name, group) as agreement:
            agreement.require_same(weight=layout, counts=counts, dtype=gradient.dtype)

    def forward(table: Tensor, zero_padding: bool = zero_padding) -> Tensor:
        wanted = without_padding(everyones, options.padding_idx if zero_padding else None)
        return reshape(lookup.forward(wanted, table), shape)

    def backward(out_grad: Tensor) -> Tensor:
        agree("embedding's backward pass", out_grad)
        return lookup.backward(reshape(averaged(out_grad, local), [flat.shape[0], shape[-1]]))

    def second_backward(table_grad: Tensor) -> Tensor:
        agree("embedding's second backward pass", table_grad)
        return averaged(forward(table_grad, zero_padding=True), local)

    return apply_linear(local, forward, backward, second_backward)


class _Lookup(ABC):
    """One call's ids, from all ranks in order, and what each pass does with them."""

    def __init__(
        self, weight: ShardedTensor, ids: Tensor, counts: list[int], padding_idx: int | None
    ) -> None:
        self.layout, self.group = weight._layout, weight._group
        self.ids, self.counts, self.padding_idx = ids, counts, padding_idx
        self.rank = collectives.rank(self.group)
        self.spans = [self.layout.span(rank) for rank in range(len(counts))]
        self.span = self.spans[self.rank]

    @abstractmethod
    def renorm(self, local: Tensor, max_norm: float, norm_type: float) -> None: ...

    @abstractmethod
    def forward(self, ids: Tensor, local: Tensor) -> Tensor:
        """The rows of this rank's part of `ids`, which are the call's, perhaps without padding."""

    @abstractmethod
    def backward(self, out_grad: Tensor) -> Tensor:
        """The gradient of this rank's chunk, from that of its rows."""


class _ByRow(_Lookup):
    def renorm(self, local: Tensor, max_norm: float, norm_type: float) -> None:
        embedding_renorm(self.ids, local, max_norm, norm_type, self.span.start)

    def forward(self, ids: Tensor, local: Tensor) -> Tensor:
        # One rank holds each row and the rest give zeros, so the sum is exact in any dtype.
        rows = embedding_gather(ids, local, self.span.start)
        return collectives.reduce_scatter_rows(rows, self.counts, self.group)

    def backward(self, out_grad: Tensor) -> Tensor:
        out_grad = collectives.all_gather_rows(out_grad, self.counts, self.group)
        return embedding_gather_backward(
            self.ids, out_grad, len(self.span), self.span.start, self.padding_idx
        )


class _ByColumn(_Lookup):
    def renorm(self, local: Tensor, max_norm: float, norm_type: float) -> None:
        ids = paddle.unique(self.ids)
        parts = collectives.all_gather(embedding_norms(ids, local, norm_type), self.group)
        # A row's norm is the norm of its parts' norms, but for p = 0, which counts and so adds.
        rows = paddle.ones_like(ids).cumsum() - 1  # on their device, which `arange` cannot be told
        norms = embedding_norms(rows, parts.transpose([1, 0]), norm_type or 1)
        embedding_renorm(ids, local, max_norm, norms=norms)

    def forward(self, ids: Tensor, local: Tensor) -> Tensor:
        columns = embedding_gather(ids, local)
        blocks = collectives.all_to_all(
            [cut(columns, span) for span in spans(self.counts)],
            lambda holder, asker: [self.counts[asker], len(self.spans[holder])],
            self.group,
        )
        return join([blocks[owner] for owner in self.layout.owners], dim=1)

    def backward(self, out_grad: Tensor) -> Tensor:
        blocks = collectives.all_to_all(
            [cut(out_grad, span, dim=1) for span in self.spans],
            lambda asker, holder: [self.counts[asker], len(self.spans[holder])],
            self.group,
        )
        rows = self.layout.shape[0]
        return embedding_gather_backward(self.ids, join(blocks), rows, 0, self.padding_idx)
