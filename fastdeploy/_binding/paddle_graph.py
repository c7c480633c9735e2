"""Reads a traced Paddle program: which ops write or draw, and which values are the same memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle

from .native import dlpack, parameters_of

SLICES = {"pd_op.slice", "pd_op.strided_slice"}
# In eager mode their results share their input's memory. In a program they are copies.
VIEWS = SLICES | {
    f"pd_op.{name}"
    for name in (
        *("reshape", "flatten", "squeeze", "unsqueeze", "transpose"),
        *("diagonal", "unbind", "as_real", "as_complex", "real", "imag"),
    )
}
# Paddle's `x[i] = y`.
ASSIGNMENTS = {"pd_op.set_value_", "pd_op.set_value_with_tensor_"}
_GUARDS = {"pd_op.share_data_", "pd_op.assign_"}

PREFIX = "fdops_"  # as in custom_op_name, csrc/bindings/paddle_custom_op.cc
_PARAMETERS = {op: parameters_of(op) for op in dlpack.op_names()}
WRITING = {op for op, each in _PARAMETERS.items() if any(p.is_written for p in each)}
DRAWING = {op for op, each in _PARAMETERS.items() if any(p.name == "seed" for p in each)}
# That function changes the case of a letter in some names.
_BY_LOWER_NAME = {f"{PREFIX}{op}": op for op in _PARAMETERS}


def our_name(name: str) -> str:
    """The op of ours that a program calls `name`, or an empty string."""
    return _BY_LOWER_NAME.get(name.removeprefix("custom_op.").rstrip("_").lower(), "")


def all_ops(block: Any) -> Iterator[Any]:
    """In program order, each branch or loop before the ops inside it."""
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from all_ops(inner)


def all_ops_by_name(desc: Any) -> Iterator[Any]:
    """Of a program in Paddle 2's format, whose ops refer to tensors by name."""
    for block in map(desc.block, range(desc.num_blocks())):
        yield from map(block.op, range(block.op_size()))


def our_ops(program: Any) -> set[str]:
    """Of a program in Paddle 3's format, or of the `desc` of one in Paddle 2's."""
    if isinstance(program, paddle.pir.Program):
        names = {op.name() for op in all_ops(program.global_block())}
    else:
        names = {op.type() for op in all_ops_by_name(program)}
    return set(map(our_name, names)) - {""}


def written_by(op: Any) -> list[tuple[str, Any]]:
    """If `op` is ours, each value that it writes, after the names of the op and the parameter."""
    name = our_name(op.name())
    if name not in WRITING:
        return []
    tensors = [parameter for parameter in _PARAMETERS[name] if parameter.takes_tensor]
    return [
        (f"{name}: {parameter.name}", value)
        for parameter, value in zip(tensors, op.operands_source(), strict=True)
        if parameter.is_written and value.initialized()
    ]


def producer(value: Any) -> str:
    """The name of the op that gave `value`. A loop's own variables have none."""
    op = value.get_defining_op()
    return op.name() if op else ""


def origin(value: Any) -> Any:
    """Paddle's in-place ops, `detach` among them, give their input another name."""
    while (name := producer(value)).startswith("pd_op.") and name.endswith("_"):
        op = value.get_defining_op()
        source = paddle.core.pir.get_op_inplace_info(op).get(value.index())
        if source is None:
            break
        value = op.operand_source(source)
    return value


class Memory(NamedTuple):
    """What a value would be in eager mode."""

    # The hashes of the values whose memory it may lie in. A branch can leave a choice.
    wholes: frozenset[int]
    # The ops whose copies stand for views on the way from those.
    views: tuple[Any, ...] = ()


class Memories:
    def __init__(self, program: Any) -> None:
        self._known: dict[int, Memory] = {}
        self._loop_inputs = {
            variable.hash(): first
            for op in all_ops(program.global_block())
            if op.name() == "pd_op.while"
            for variable, first in zip(
                op.as_while_op().body().args(), op.operands_source()[1:], strict=True
            )
        }

    def of(self, value: Any) -> Memory:
        value = origin(value)
        if (key := value.hash()) not in self._known:
            parts = [self.of(source) for source in self._sources(value)]
            views = [view for part in parts for view in part.views]
            views += [value.get_defining_op()] * (producer(value) in VIEWS)
            wholes = [whole for part in parts for whole in part.wholes] or [key]
            self._known[key] = Memory(frozenset(wholes), tuple(dict.fromkeys(views)))
        return self._known[key]

    def _sources(self, value: Any) -> list[Any]:
        name, op = producer(value), value.get_defining_op()
        if not name:
            return [self._loop_inputs[value.hash()]] if value.hash() in self._loop_inputs else []
        if name in VIEWS or (name == "builtin.split" and producer(op.operand_source(0)) in VIEWS):
            return [op.operand_source(0)]
        if name == "pd_op.if":
            return [block.back().operand_source(value.index()) for block in op.blocks()]
        if name == "pd_op.while":  # its first operand, and its body's first result, is the test
            ends = op, op.as_while_op().body().back()
            return [end.operand_source(value.index() + 1) for end in ends]
        return []


def guarded(value: Any) -> Any:
    """`value`, through an in-place op that does nothing. Paddle's `share_data_` lacks bfloat16."""
    is_bfloat16 = value.dtype.name == "BFLOAT16"
    return paddle._C_ops.assign_(value) if is_bfloat16 else paddle._C_ops.share_data_(value)


def never_merge(op: Any) -> None:
    """Paddle merges no op whose result an in-place op uses."""
    for result in op.results():
        users = result.all_used_ops()
        if result.is_combine():
            for user in users:
                never_merge(user)
        elif result.is_dense_tensor_type() and all(u.name() not in _GUARDS for u in users):
            here = paddle.pir.get_current_insertion_point()
            paddle.pir.set_insertion_point_after(op)
            guarded(result)
            paddle.pir.set_insertion_point(here)
