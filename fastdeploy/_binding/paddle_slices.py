"""Makes the reads of a traced program see its writes. Its slices are copies, and not views."""

from __future__ import annotations

import collections
from typing import Any

import paddle

from .paddle_graph import (
    ASSIGNMENTS,
    SLICES,
    Memories,
    all_ops,
    never_merge,
    producer,
    written_by,
)


def refuse_write_to_view(what: str, view: str) -> None:
    raise ValueError(
        f"{what} is written in place, but in a traced program the result of "
        f"{view.removeprefix('pd_op.')} is a copy. Pass the tensor itself, or a slice of it that "
        "is taken beside the call"
    )


def take_again(program: Any, outputs: Any) -> Any:
    """Has each read of a slice that follows a write to its source take the slice anew.

    Returning a slice is such a read. So this gives the outputs to use in place of `outputs`. It
    also keeps Paddle from merging a read after a write with an equal one before it.
    """
    block, memories = program.global_block(), Memories(program)
    history = _History(block, memories)
    # All are found before the program changes.
    stale_reads = [
        (op, at)
        for op in all_ops(block)
        for at, value in enumerate(op.operands_source())
        if value.initialized() and history.is_stale(value, op)
    ]

    readers = [op for op in all_ops(block) if any(map(history.may_change, op.operands_source()))]

    def output(value: Any) -> Any:
        is_stale = isinstance(value, paddle.pir.Value) and history.is_stale(value, None)
        return _taken_again(value, memories) if is_stale else value

    with paddle.static.program_guard(program):
        paddle.pir.set_insertion_point_to_block_end(block)
        outputs = paddle.utils.map_structure(output, outputs)
        for op, at in stale_reads:
            if op.name() in ASSIGNMENTS and at == 0:
                _refuse_read("a slice that is assigned to")
            paddle.pir.set_insertion_point(op)
            op.operand(at).set_source(_taken_again(op.operand_source(at), memories))
        paddle.pir.set_insertion_point_to_block_end(block)
        for op in readers:
            never_merge(op)
    return outputs


class _History:
    """When each tensor is written. Time counts the ops in program order."""

    def __init__(self, block: Any, memories: Memories) -> None:
        ops, self._memories = list(all_ops(block)), memories
        self._times, self._end = {op.id(): time for time, op in enumerate(ops)}, len(ops)
        self._loops = [
            (time, time + 1 + len(list(all_ops(op.as_while_op().body()))))
            for time, op in enumerate(ops)
            if op.name() == "pd_op.while"
        ]
        self._writes: dict[int, list[int]] = collections.defaultdict(list)
        for time, op in enumerate(ops):
            targets = written_by(op)
            for what, value in targets:
                # Tracing has replaced the slices that it could see.
                if views := self._memories.of(value).views:
                    refuse_write_to_view(what, views[-1].name())
            if op.name() in ASSIGNMENTS:
                targets = [("", op.operand_source(0))]
            for _, value in targets:
                memory = self._memories.of(value)
                for whole in () if memory.views else memory.wholes:
                    self._writes[whole].append(time)

    def may_change(self, value: Any) -> bool:
        """If so, two equal reads must stay two. Inputs may overlap, so any of them may."""
        if not value.initialized():
            return False
        wholes = self._memories.of(value).wholes
        return producer(value) == "pd_op.data" or not wholes.isdisjoint(self._writes)

    def is_stale(self, value: Any, reader: Any) -> bool:
        wholes, views = self._memories.of(value)
        if not views:
            return False
        taken = self._times[views[-1].id()]
        read = self._end if reader is None else self._times[reader.id()]
        # A read in a loop also follows the writes of the round before.
        until = max([read] + [end for start, end in self._loops if taken < start < read < end])
        return any(taken < time < until for whole in wholes for time in self._writes.get(whole, ()))


def _taken_again(view: Any, memories: Memories) -> Any:
    if producer(view) == "pd_op.share_data_":
        return _taken_again(view.get_defining_op().operand_source(0), memories).detach()
    # Whether eager mode's `reshape` gives a view depends on strides, which a program lacks.
    if (name := producer(view)) not in SLICES:
        _refuse_read(f"the result of {name.removeprefix('pd_op.') or 'a loop'}")
    cut, same = view.get_defining_op(), paddle.pir.IrMapping()
    whole, *bounds = cut.operands_source()
    same.add(whole, _taken_again(whole, memories) if memories.of(whole).views else whole)
    for bound in bounds:
        same.add(bound, bound)
    again = cut.clone(same, paddle.pir.CloneOptions(False, True, False))
    never_merge(again)
    return again.result(0)


def _refuse_read(what: str) -> None:
    raise ValueError(
        f"{what} is read after a write to the tensor that it was taken from, but in a traced "
        "program it is a copy, and would hold the old values. Take it after the write, or keep "
        "the old values with clone()"
    )
