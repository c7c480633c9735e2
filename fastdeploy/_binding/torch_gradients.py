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
        registered.register_autograd(_Lookup.backward, setup_context=_Lookup.setup_context)
        return

    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        grad = next(grad for grad in grads if grad is not None and grad.is_floating_point())
        return _missing_gradients(op, ctx, grad)

    registered.register_autograd(backward, setup_context=_save_shapes)


def call(op: str, *arguments: Any) -> list[torch.Tensor]:
    """Calls the registered op, and returns its outputs."""
    registered = getattr(torch.ops.fastdeploy, op).default
    if not torch._C._are_functorch_transforms_active():
        return _as_list(registered(*arguments))
    # `torch.func` refuses the autograd.Function that PyTorch makes of a registered formula.
    if op == "embedding_gather":
        return [_Lookup.apply(*arguments)]
    with torch.no_grad():
        outputs = _as_list(registered(*arguments))
    reals = [x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return [_NoGradient.apply(op, x, *reals) if x.is_floating_point() else x for x in outputs]


def _as_list(outputs: Any) -> list[torch.Tensor]:
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs or ())


def mark_overwritten(op: str, tensor: torch.Tensor) -> None:
    """Otherwise the gradient would pass through a written result as if it had not changed."""
    if tensor.requires_grad and torch.is_grad_enabled():
        whole = tensor if tensor._base is None else tensor._base
        if not whole.is_leaf:
            tensor.copy_(_NoGradient.apply(op, tensor))


def refuse_tangent(op: str, tensor: torch.Tensor) -> None:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{op} has no forward-mode gradient")


class _Lookup(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(ids: torch.Tensor, weight: torch.Tensor, vocab_start: int) -> torch.Tensor:
        return torch.ops.fastdeploy.embedding_gather(ids, weight, vocab_start)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ids, weight, ctx.vocab_start = inputs
        ctx.rows = weight.shape[0]
        ctx.save_for_backward(ids)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        arguments = *ctx.saved_tensors, grad, ctx.rows, ctx.vocab_start, None
        return None, call("embedding_gather_backward", *arguments)[0], None


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.specs = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]


def _missing_gradients(op: str, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    pairs = zip(ctx.specs, ctx.needs_input_grad, strict=True)
    return tuple(_no_gradient(op, grad.detach(), *spec) if asked else None for spec, asked in pairs)


class _NoGradient(torch.autograd.Function):
    """A copy of `result`, which `op` made from `sources`, or wrote."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: str, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.op = inputs[0]
        _save_shapes(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _missing_gradients(ctx.op, ctx, grad)


# An op, because torch.compile traces each backward pass whether or not it will ever run.
@torch.library.custom_op(
    "fastdeploy::no_gradient",
    mutates_args=(),
    schema="(str op, Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor",
)
def _no_gradient(op: str, grad: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise NotImplementedError(f"{op} has no gradient. Detach its inputs, or its result")


_no_gradient.register_fake(lambda op, grad, shape, dtype: grad.new_empty(shape, dtype=dtype))
