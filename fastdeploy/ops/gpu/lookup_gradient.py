"""Ties a lookup's gradient into Paddle's autograd. The custom ops have no gradient ops."""

from __future__ import annotations

from typing import Any

import paddle

from ..._binding import Tensor, call
from .embedding_training import embedding_gather_backward


def needs_gradient(weight: Tensor) -> bool:
    return not weight.stop_gradient and paddle.is_grad_enabled()


def gather(ids: Tensor, weight: Tensor, vocab_start: int, padding_idx: int | None) -> Tensor:
    """`embedding_gather` on Paddle tensors. The row of `padding_idx` gets no gradient."""
    if needs_gradient(weight):
        return _Gather.apply(weight, ids, vocab_start, padding_idx)
    return call("embedding_gather", ids, weight, vocab_start)[0]


class _Gather(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, ids: Tensor, vocab_start: int, padding_idx: int | None
    ) -> Tensor:
        out = call("embedding_gather", ids, weight, vocab_start)[0]
        # A program traced from source calls `backward` only with this. The bytecode tracer stays in
        # dynamic mode, and with it would look for a gradient op of the gather's own.
        if not paddle.in_dynamic_mode():
            out.stop_gradient = False
        # A copy, since a caller may refill its buffer of ids before the backward pass.
        ctx.save_for_backward(ids.clone())
        ctx.arguments = weight.shape[0], vocab_start, padding_idx
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensor()
        return embedding_gather_backward(ids, out_grad, *ctx.arguments), None
