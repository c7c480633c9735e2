"""Ties a lookup's gradient into Paddle's autograd. The custom ops have no gradient ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from ..._binding import Tensor, call
from .embedding_training import embedding_gather_backward

Map = Callable[[Tensor], Tensor]


def needs_gradient(weight: Tensor) -> bool:
    return not weight.stop_gradient and paddle.is_grad_enabled()


def gather(ids: Tensor, weight: Tensor, vocab_start: int, padding_idx: int | None) -> Tensor:
    """`embedding_gather` on Paddle tensors. The row of `padding_idx` gets no gradient."""
    if needs_gradient(weight):
        return _Gather.apply(weight, ids, vocab_start, padding_idx)
    return call("embedding_gather", ids, weight, vocab_start)[0]


def without_padding(ids: Tensor, padding_idx: int | None) -> Tensor:
    """Puts an id that no table holds in its place."""
    if padding_idx is None or 0 in ids.shape:
        return ids
    return paddle.where(ids == padding_idx, paddle.full_like(ids, -1), ids)


def apply_linear(x: Tensor, function: Map, backward: Map, second: Map | None = None) -> Tensor:
    """`function(x)`, for a function that is linear, with gradients of every order.

    `second` is the backward pass of `backward`, where that is not `function` itself.
    """
    if not needs_gradient(x):
        return function(x.detach())
    return _Linear.apply(x, function, backward, second or function)


class _Linear(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Map, backward: Map, second: Map) -> Tensor:
        ctx.maps = backward, second
        return function(x.detach())

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> Tensor:
        return apply_linear(out_grad, *ctx.maps)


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
        if not paddle.in_dynamic_mode():
            return embedding_gather_backward(ids, out_grad, *ctx.arguments), None
        return _scatter(ids, out_grad, *ctx.arguments), None


def _scatter(ids: Tensor, out_grad: Tensor, rows: int, start: int, padding: int | None) -> Tensor:
    return apply_linear(
        out_grad,
        lambda grad: embedding_gather_backward(ids, grad, rows, start, padding),
        lambda table: call("embedding_gather", without_padding(ids, padding), table, start)[0],
    )
