"""What PyTorch's autograd gets from the ops: the lookup's gradient, and otherwise an error.

The error comes only when a backward pass needs the missing gradient, so inference works without
`torch.no_grad()`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad


def register(op: str, registered: Any) -> None:
    """For an op that writes nothing in place. PyTorch takes no formula for the others."""
    if op == "embedding_gather":
        registered.register_autograd(_lookup_backward, setup_context=_save_lookup)
        return

    def save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.specs = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]

    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        grad = next(grad for grad in grads if grad is not None and grad.is_floating_point())
        pairs = zip(ctx.specs, ctx.needs_input_grad, strict=True)
        return tuple(_no_gradient(op, grad, *spec) if needed else None for spec, needed in pairs)

    registered.register_autograd(backward, setup_context=save_shapes)


def mark_overwritten(op: str, tensor: torch.Tensor) -> None:
    """Otherwise the gradient would pass through a written result as if it had not changed."""
    if tensor.requires_grad and torch.is_grad_enabled():
        whole = tensor if tensor._base is None else tensor._base
        if not whole.is_leaf:
            tensor.copy_(_Overwritten.apply(tensor, op))


def refuse_tangent(op: str, tensor: torch.Tensor) -> None:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{op} has no forward-mode gradient")


def _save_lookup(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ids, weight, ctx.vocab_start = inputs
    ctx.rows = weight.shape[0]
    ctx.save_for_backward(ids)


def _lookup_backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor, None]:
    backward = torch.ops.fastdeploy.embedding_gather_backward
    return None, backward(*ctx.saved_tensors, grad, ctx.rows, ctx.vocab_start, None), None


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, op: str) -> torch.Tensor:
        ctx.op = op
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _no_gradient(ctx.op, grad, grad.shape, grad.dtype), None


# An op, because torch.compile traces each backward pass whether or not it will ever run.
@torch.library.custom_op(
    "fastdeploy::no_gradient",
    mutates_args=(),
    schema="(str op, Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor",
)
def _no_gradient(op: str, grad: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise NotImplementedError(f"{op} has no gradient. Detach its inputs, or its result")


_no_gradient.register_fake(lambda op, grad, shape, dtype: grad.new_empty(shape, dtype=dtype))
