"""Adds an op to the Paddle program being traced, so that it acts there as it does in eager mode.

Paddle 3 optimises a program as if its ops were pure. Most of this file keeps it from merging,
dropping or misdirecting those of ours that write in place or draw a seed.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import framework
from paddle.base.dygraph import base
from paddle.base.layer_helper import LayerHelper

from . import paddle_bytecode, paddle_gradients, paddle_hooks
from .paddle_graph import DRAWING, SLICES, VIEWS, guarded, never_merge, origin, producer
from .paddle_slices import refuse_write_to_view


def append(
    op: str,
    custom_op: str,
    inputs: list[Any],
    attributes: list[Any],
    written: dict[int, str],
    num_outputs: int,
) -> list[Any]:
    # An eager tensor, such as a cache that a layer keeps in a list, becomes part of the program.
    inputs = [paddle.jit.dy2static.Ld(value) for value in inputs]
    is_lacking = paddle_gradients.is_lacking(op, inputs)
    if written or op in DRAWING or is_lacking:
        paddle_hooks.require(op)
    if not framework.in_pir_mode():
        if written:
            raise ValueError(
                f"{op}: {', '.join(written.values())} is written in place, which a traced program "
                "keeps only in Paddle 3's format. Call the op in eager mode, or use Paddle 3"
            )
        variables = _append_by_name(custom_op, inputs, attributes, num_outputs)
        for variable in variables if is_lacking else ():
            variable.lacks_gradient_of = op  # for `paddle_gradients`
        return variables
    stand_ins = {at: _prepare_write(inputs[at], f"{op}: {name}") for at, name in written.items()}
    given = [stand_ins.get(at, value) for at, value in enumerate(inputs)]
    results = _C_ops._run_custom_op(custom_op, *given, *attributes)
    added = paddle.pir.get_current_insertion_point().prev()
    # Two calls with equal arguments may draw two seeds, or write twice. Outputs pass through their
    # guard against merging, or an export would prune it.
    outputs = [guarded(result) for result in results[:num_outputs]]
    never_merge(added)
    for result, output in zip(results, outputs, strict=False):
        # The first is for `paddle_gradients`. The second keeps Paddle from asking for a gradient.
        result.stop_gradient, output.stop_gradient = not paddle.is_grad_enabled(), True
    for at, stand_in in stand_ins.items():
        _write_back(inputs[at], stand_in)
        _allow_earlier_slices(stand_in)
    return outputs


def _prepare_write(value: Any, what: str) -> Any:
    """Returns the tensor that an op should write in order to change `value`."""
    source = origin(value)
    name, readers = producer(source), source.all_used_ops()
    has_views = name in VIEWS or any(reader.name() in VIEWS for reader in readers)
    if has_views and not (base.in_to_static_mode() or paddle_bytecode.is_running()):
        raise ValueError(
            f"{what} is written in place, but it is a view or has one, and in a program a view "
            "is a copy. Build the program with paddle.jit.to_static, which keeps slices up to date"
        )
    if name in SLICES:
        _prepare_write(source.get_defining_op().operand_source(0), what)
        return paddle.assign(value)
    if name in VIEWS:
        refuse_write_to_view(what, name)
    # Paddle assumes that inputs and parameters never change, and would merge a read after the write
    # with an equal one before it. Under `to_static`, `paddle_slices` sees to that.
    if name in ("pd_op.data", "builtin.parameter") and not base.in_to_static_mode():
        for reader in readers:
            never_merge(reader)
    return value


def _write_back(value: Any, contents: Any) -> None:
    """A program's slices are copies, so new contents go to the tensor that `value` was cut from.

    Later reads of the slice get them from there: see `paddle_slices`.
    """
    while producer(origin(value)) in SLICES:
        cut = origin(value).get_defining_op()
        value, starts, ends, *steps = cut.operands_source()
        axes, dropped = cut.attrs()["axes"], cut.attrs().get("decrease_axis", [])
        step = steps[0] if steps else [1] * len(axes)
        whole = paddle.assign(value) if producer(origin(value)) in SLICES else value
        _C_ops.set_value_with_tensor_(whole, contents, starts, ends, step, axes, dropped, [])
        contents = whole


def _allow_earlier_slices(value: Any) -> None:
    """Lets a step read `x[0]` and then write `x`, as Paddle lets it before `x[:] = y`.

    Paddle refuses a write that follows a view in the list of a tensor's uses. Slices are copies
    here, and setting an operand again moves its use to the end.
    """
    for user in value.all_used_ops():
        if user.name() in SLICES and user.operand_source(0).is_same(value):
            user.operand(0).set_source(value)


def _append_by_name(
    name: str, inputs: list[Any], attributes: list[Any], num_outputs: int
) -> list[Any]:
    """Adds the op to a program of Paddle 2's kind, which takes everything by name."""
    proto = framework.OpProtoHolder.instance().get_op_proto(name)
    helper = LayerHelper(name)
    given = {
        slot.name: value
        for slot, value in zip(proto.inputs, inputs, strict=True)
        if value is not None
    }
    outputs = {
        slot.name: helper.create_variable(dtype="float32", stop_gradient=True)
        for slot in proto.outputs[:num_outputs]
    }
    # Paddle lists attributes of its own after ours.
    named = {slot.name: value for slot, value in zip(proto.attrs, attributes, strict=False)}
    helper.append_op(type=name, inputs=given, outputs=outputs, attrs=named)
    return list(outputs.values())
