"""What has to happen around the call of a Paddle program, for it to act as eager mode does."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import _current_expected_place

from . import paddle_bytecode, paddle_gradients
from .paddle_graph import (
    DRAWING,
    VIEWS,
    WRITING,
    Memories,
    all_ops,
    origin,
    our_ops,
    producer,
    written_by,
)

_IN_ORDER = "FLAGS_new_executor_sequential_run"
_order_lock = threading.Lock()
_flags_before: list[dict[str, Any]] = []  # an entry for each program that runs in order


@contextlib.contextmanager
def in_order() -> Iterator[None]:
    """Paddle runs independent ops in no set order, so two draws could swap their seeds.

    It also takes two names of the same memory for independent, so a read could pass a write. It
    reads this flag when it first runs a program or a branch.
    """
    with _order_lock:
        _flags_before.append(paddle.get_flags(_IN_ORDER))
        paddle.set_flags({_IN_ORDER: True})
    try:
        yield
    finally:
        with _order_lock:
            paddle.set_flags(_flags_before.pop())


class Caller:
    """Studies a program once. `sources` are the values of its inputs and then its parameters."""

    def __init__(self, program: Any, sources: Sequence[Any], outputs: Sequence[Any]) -> None:
        ours = our_ops(program)
        needs_order = bool(ours & (DRAWING | WRITING))
        self._order = in_order if needs_order else contextlib.nullcontext
        # By place among the sources, the names of an op and a parameter that write there.
        self._written: dict[int, str] = {}
        # By place among the outputs, the op whose gradient is lacking.
        self._lacking: dict[int, str] = {}
        # The outputs that stand for views, and the places of their sources. The outputs count last.
        self._copies: list[tuple[int, int, paddle_bytecode.Cuts]] = []
        # A piece of a function that the bytecode tracer has cut may take the slice that we write.
        has_views = any(producer(origin(value)) in {*VIEWS, "builtin.split"} for value in outputs)
        if ours or (has_views and paddle_bytecode.is_running()):
            self._study(program, sources, outputs)
        self.is_needed = needs_order or bool(self._lacking or self._copies)

    def _study(self, program: Any, sources: Sequence[Any], outputs: Sequence[Any]) -> None:
        memories = Memories(program)
        places = {value.hash(): at for at, value in enumerate(sources)}
        for op in all_ops(program.global_block()):
            for what, value in written_by(op):
                for whole in _written_wholes(value, memories) & places.keys():
                    self._written[places[whole]] = what
        lacking = paddle_gradients.lacking_in(program)
        places = {origin(x).hash(): len(sources) + at for at, x in enumerate(outputs)} | places
        for at, value in enumerate(outputs):
            if value.hash() in lacking:
                self._lacking[at] = lacking[value.hash()]
            wholes, views = memories.of(value)
            for whole in wholes & places.keys() if views and paddle_bytecode.is_running() else ():
                self._copies.append((at, places[whole], paddle_bytecode.cuts_of(views)))

    def __call__(
        self, run: Callable[[Any], Any], nest: Any, parameters: Sequence[Any], is_training: bool
    ) -> Any:
        flat = paddle.utils.flatten(nest)
        inputs = [
            at for at, each in enumerate(flat) if isinstance(each, paddle.Tensor | np.ndarray)
        ]
        sources = [*(flat[at] for at in inputs), *parameters]
        for place, what in self._written.items():
            if isinstance(sources[place], paddle.Tensor):
                paddle_bytecode.prepare_write(what, sources[place])
        stand_ins = self._stand_ins(sources, len(inputs)) if self._written else {}
        for place, stand_in in stand_ins.items():
            flat[inputs[place]] = stand_in
        with self._order():
            result = run(paddle.utils.pack_sequence_as(nest, flat) if stand_ins else nest)
        for place, stand_in in stand_ins.items():
            _copy_back(sources[place], stand_in)
        for place, what in self._written.items():
            paddle_gradients.mark_overwritten(what.partition(":")[0], sources[place])
        if self._copies:
            outputs = [x for x in paddle.utils.flatten(result) if isinstance(x, paddle.Tensor)]
            tensors = sources + outputs
            for place, source, cuts in self._copies:
                paddle_bytecode.note_copy(outputs[place], tensors[source], cuts)
        return paddle_gradients.mark_outputs(result, self._lacking if is_training else {}, sources)

    def _stand_ins(self, sources: Sequence[Any], num_inputs: int) -> dict[int, Any]:
        """By place, a copy of ours for each written input of which Paddle would make its own."""
        copied = [at for at in range(num_inputs) if _is_copied(sources[at])]
        for place, what in self._written.items():
            if place >= num_inputs and not sources[place].is_contiguous():
                raise ValueError(
                    f"{what} is written in place, but it is a buffer that is not contiguous, so "
                    "the program would write a copy. Pass it as an input instead"
                )
            for at in range(len(sources)) if place in copied else copied:
                if at != place:
                    _refuse_overlap(what, sources[place], sources[at])
        return {place: _stand_in(sources[place]) for place in copied if place in self._written}


def _written_wholes(value: Any, memories: Memories) -> set[int]:
    """A slice is written as a copy, which `paddle_program` then assigns to its source."""
    wholes = set(memories.of(value).wholes)
    if producer(value) == "pd_op.assign" or memories.of(value).views:
        for user in value.all_used_ops():
            is_assignment = user.name() == "pd_op.set_value_with_tensor_"
            if is_assignment and user.operand_source(1).is_same(value):
                wholes |= _written_wholes(user.operand_source(0), memories)
    return wholes


def _is_copied(tensor: Any) -> bool:
    """Whether Paddle would hand the program a copy."""
    if isinstance(tensor, np.ndarray):
        return not (tensor.flags.c_contiguous and _current_expected_place().is_cpu_place())
    return not (tensor.is_contiguous() and tensor.place._equals(_current_expected_place()))


def _refuse_overlap(what: str, written: Any, other: Any) -> None:
    if np.shares_memory(_addresses(written), _addresses(other)):
        raise ValueError(
            f"{what} is written in place and overlaps another input, but one of them is not "
            "contiguous, so the program gets a copy of it. Pass the whole tensor once, and slice "
            "it in a function that is traced with full_graph=True"
        )


def _addresses(tensor: Any) -> Any:
    """An array that lies where the tensor does, on any device. It must not be read."""
    if isinstance(tensor, np.ndarray):
        return tensor
    if 0 in tensor.shape or not tensor._is_initialized():
        return np.empty(0)
    size = tensor.element_size()
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.get_strides()),
        "typestr": f"|V{size}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _stand_in(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray):
        return paddle.to_tensor(tensor)
    copy, place = paddle.assign(tensor), _current_expected_place()
    return copy if copy.place._equals(place) else copy._copy_to(place, True)


def _copy_back(tensor: Any, stand_in: Any) -> None:
    if isinstance(tensor, np.ndarray):
        tensor[...] = stand_in.numpy()
    else:
        tensor.detach()[...] = stand_in.detach()._copy_to(tensor.place, True)
