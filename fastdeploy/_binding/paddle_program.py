"""Adds an op to the Paddle program being traced, so that it acts there as it does in eager mode.

Paddle 3 optimises a program as if its ops were pure. Most of this file keeps it from merging,
dropping or misdirecting those of ours that write in place or draw a seed.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import framework
from paddle.base.layer_helper import LayerHelper
from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

_SLICES = {"pd_op.slice", "pd_op.strided_slice"}
# The releases whose `jit.save` is known to drop writes, and whose private pruner we know.
_RELEASES_THAT_DROP_WRITES = ("3.0", "3.1", "3.2", "3.3")


def trace_as_one_op(function: Callable[..., Any]) -> None:
    """Has both kinds of `to_static` call `function` on traced tensors, and not look inside it."""
    paddle.jit.not_to_static(function)
    # Paddle 2's bytecode tracer aborts on a custom op. Unlisted, it runs the function eagerly.
    if paddle.version.major != "2" and function not in paddle_api_list:
        paddle_api_list.append(function)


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
    if not framework.in_pir_mode():
        if written:
            raise ValueError(
                f"{op}: {', '.join(written.values())} is written in place, which a traced program "
                "keeps only in Paddle 3's format. Call the op in eager mode, or use Paddle 3"
            )
        return _append_by_name(custom_op, inputs, attributes, num_outputs)
    if written:
        _keep_writes_on_export()
    stand_ins = {at: _prepare_write(inputs[at], f"{op}: {name}") for at, name in written.items()}
    given = [stand_ins.get(at, value) for at, value in enumerate(inputs)]
    results = _C_ops._run_custom_op(custom_op, *given, *attributes)
    added = paddle.pir.get_current_insertion_point().prev()
    # Two calls with equal arguments may draw two seeds, or write twice. Outputs pass through their
    # guard against merging, or an export would prune it.
    outputs = [_C_ops.share_data_(result) for result in results[:num_outputs]]
    _never_merge(added)
    for output in outputs:
        output.stop_gradient = True
    for at, stand_in in stand_ins.items():
        _write_back(inputs[at], stand_in)
        _allow_earlier_slices(stand_in)
    return outputs


def _name(op: Any) -> str:
    return op.name() if op else ""


def _producer(value: Any) -> str:
    """The name of the op that gave `value`. A loop's own variables have none."""
    return _name(value.get_defining_op())


def _prepare_write(value: Any, what: str) -> Any:
    """Returns the tensor that an op should write in order to change `value`."""
    producer = _producer(value)
    if producer in _SLICES:
        _prepare_write(value.get_defining_op().operand_source(0), what)
        return paddle.assign(value)
    if producer in framework.stride_ops:
        raise ValueError(
            f"{what} is written in place, but in a traced program the result of "
            f"{producer.removeprefix('pd_op.')} is a copy. Pass the tensor itself, or a slice of it"
        )
    # Paddle assumes that inputs and parameters never change, and would merge a read after the write
    # with an equal one before it.
    if producer in ("pd_op.data", "builtin.parameter"):
        for reader in value.all_used_ops():
            _never_merge(reader)
    return value


def _never_merge(op: Any) -> None:
    """Paddle merges no op whose result an in-place op uses, and `share_data_` is a free one."""
    for result in op.results():
        users = result.all_used_ops()
        if result.is_combine():
            for user in users:
                _never_merge(user)
        elif result.is_dense_tensor_type() and "pd_op.share_data_" not in map(_name, users):
            here = paddle.pir.get_current_insertion_point()
            paddle.pir.set_insertion_point_after(op)
            _C_ops.share_data_(result)
            paddle.pir.set_insertion_point(here)


def _write_back(value: Any, contents: Any) -> None:
    """A program's slices are copies, so new contents go to `value` and to all it was cut from."""
    if _producer(value) not in _SLICES:
        return
    _C_ops.set_value_with_tensor_(value, contents, [], [], [], [], [], [])
    while _producer(value) in _SLICES:
        cut = value.get_defining_op()
        whole, starts, ends, *steps = cut.operands_source()
        axes, dropped = cut.attrs()["axes"], cut.attrs().get("decrease_axis", [])
        step = steps[0] if steps else [1] * len(axes)
        _C_ops.set_value_with_tensor_(whole, value, starts, ends, step, axes, dropped, [])
        value = whole


def _allow_earlier_slices(value: Any) -> None:
    """Lets a step read `x[0]` and then write `x`, as Paddle lets it before `x[:] = y`.

    Paddle refuses a write that follows a view in the list of a tensor's uses. Slices are copies
    here, and setting an operand again moves its use to the end.
    """
    for user in value.all_used_ops():
        if user.name() in _SLICES and user.operand_source(0).is_same(value):
            user.operand(0).set_source(value)


def _writes_in_place(block: Any) -> bool:
    return any(
        (op.name().startswith("custom_op.fdops_") and op.name().endswith("_"))
        or any(map(_writes_in_place, op.blocks()))
        for op in block.ops
    )


@functools.cache
def _keep_writes_on_export() -> None:
    """`jit.save` drops each op whose results reach no output, and with it any write in place.

    An op cannot opt out, so this makes `skip_prune_program=True` the rule for the programs that
    hold such an op of ours. Other programs are pruned as before, and other releases are left alone.
    """
    release = f"{paddle.version.major}.{paddle.version.minor}"
    if release not in _RELEASES_THAT_DROP_WRITES:
        warnings.warn(
            f"fastdeploy-ops does not know whether Paddle {release} keeps writes in place when it "
            "exports a program. Pass skip_prune_program=True to paddle.jit.save",
            RuntimeWarning,
            stacklevel=1,
        )
        return

    from paddle.static import pir_io

    prune = pir_io.pir_prune_with_input

    @functools.wraps(prune)
    def prune_unless_written(program: Any, *args: Any) -> None:
        if not _writes_in_place(program.global_block()):
            prune(program, *args)

    pir_io.pir_prune_with_input = prune_unless_written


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
