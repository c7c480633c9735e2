"""The PyTorch binding. Importing this registers every op as `torch.ops.fastdeploy.NAME`.

PyTorch's dispatcher costs more than most of our kernels. So a call goes through it only when a
tracer, autograd or an unusual tensor has to see the op.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_alias_of,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C import _dispatch_tls_is_dispatch_key_included as _is_key_included
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import torch_gradients
from .frameworks import NUM_SEEDS, Framework
from .native import dlpack
from .torch_schema import Schema

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _empty(shape: list[Any], dtype: str, like: torch.Tensor) -> torch.Tensor:
    # PyTorch parses separate sizes a microsecond sooner than a list of them.
    return like.new_empty(*shape or [()], dtype=getattr(torch, dtype))


runtime = dlpack.TorchBinding(
    Framework(
        torch.Tensor,
        torch.utils.dlpack.to_dlpack,
        _empty,
        lambda like: torch.cuda.current_stream(like.device).cuda_stream,
        lambda: torch.randint(NUM_SEEDS, (), device="cpu").item(),
    ),
    torch,
)


def call(op: str, values: tuple[Any, ...]) -> list[torch.Tensor]:
    if not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (_is_torch_function_mode_enabled() and _is_key_included(torch.DispatchKey.PreDispatch))
    ):
        outputs = runtime.call_if_plain(op, values)
        if outputs is not None:
            return outputs
    return _call_registered(op, values)


def _call_registered(op: str, values: tuple[Any, ...]) -> list[torch.Tensor]:
    schema = _SCHEMAS[op]
    tensors = [
        (parameter, value)
        for parameter, value in zip(schema.parameters, values, strict=True)
        if isinstance(value, torch.Tensor)
    ]
    for parameter, tensor in tensors:
        if type(tensor).__name__ == "DTensor":
            raise TypeError(
                f"{op}: {parameter.name} is a DTensor. Pass its to_local() or full_tensor()"
            )
        if parameter.is_written and not is_dynamo_compiling() and tensor.is_neg():
            raise TypeError(f"{op}: {parameter.name} is written in place, but is a negated view")
        torch_gradients.refuse_tangent(op, tensor)
    outputs = torch_gradients.call(op, *schema.to_arguments(values))
    for parameter, tensor in tensors:
        if parameter.is_written:
            torch_gradients.mark_overwritten(op, tensor)
    return outputs


def _run(schema: Schema, *arguments: Any) -> Any:
    values = schema.to_values(arguments)
    return schema.to_result(runtime.call(schema.op, _with_copies_restored(schema, values)))


def _with_copies_restored(schema: Schema, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """A compiler drops a clone that is only read, even beside a write to the tensor itself."""
    pairs = list(zip(schema.parameters, values, strict=True))
    written = [value for each, value in pairs if each.is_written and value is not None]

    def is_shared(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and any(_is_alias_of(value, x) for x in written)

    return tuple(x.clone() if not each.is_written and is_shared(x) else x for each, x in pairs)


def _register(op: str) -> Schema:
    schema = Schema(op)
    written = [parameter.name for parameter in schema.parameters if parameter.is_written]
    # PyTorch 2.7 takes no tags. The nonce alone then keeps its compiler from merging two draws.
    is_tagged = schema.draws_seeds and torch.__version__ >= "2.8"
    registered = torch.library.custom_op(
        f"fastdeploy::{op}",
        functools.partial(_run, schema),
        mutates_args=written,
        schema=schema.text,
        **{"tags": [torch.Tag.nondeterministic_seeded]} if is_tagged else {},
    )
    registered.register_fake(schema.fake_result)
    if not written:
        torch_gradients.register(op, registered)
    return schema


_SCHEMAS = {op: _register(op) for op in dlpack.op_names()}
