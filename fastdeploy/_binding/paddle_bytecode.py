"""Keeps writes in place right under Paddle's bytecode tracer.

That tracer cuts a function into several programs, with Python between them. A view that one piece
hands to the next is a copy. Before a write, it becomes a true view, or the write is refused.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import paddle

from .native import parameters_of
from .paddle_graph import SLICES, WRITING, producer

# The index of each slice on the way from a tensor to a view. None if only the program knows it.
Cuts: TypeAlias = list[tuple[Any, ...]] | None


class _Copy(NamedTuple):
    tensor: weakref.ref[Any]
    version: int
    source: Any
    cuts: Cuts


# For each thread that is in such a function, the copies that are still in use, by their id.
running: dict[int, dict[int, _Copy]] = {}


@contextlib.contextmanager
def function_running() -> Iterator[None]:
    thread = threading.get_ident()
    is_outermost = thread not in running
    running.setdefault(thread, {})
    try:
        yield
    finally:
        if is_outermost:
            running.pop(thread).clear()


def is_running() -> bool:
    return threading.get_ident() in running


def cuts_of(views: Sequence[Any]) -> Cuts:
    cuts = []
    for view in views:
        bounds = view.operands_source()[1:]
        if view.name() not in SLICES or any(producer(b) != "pd_op.full_int_array" for b in bounds):
            return None
        lists = [bound.get_defining_op().attrs()["value"] for bound in bounds]
        index: list[Any] = [slice(None)] * view.operand_source(0).ndim
        for axis, *span in zip(view.attrs()["axes"], *lists, strict=True):
            index[axis] = span[0] if axis in view.attrs().get("decrease_axis", []) else slice(*span)
        cuts.append(tuple(index))
    return cuts


def note_copy(tensor: Any, source: Any, cuts: Cuts) -> None:
    if (copies := running.get(threading.get_ident())) is not None:
        key = id(tensor)
        reference = weakref.ref(tensor, lambda _: copies.pop(key, None))
        copies[key] = _Copy(reference, tensor.inplace_version, source, cuts)


def prepare_call(op: str, values: Sequence[Any]) -> None:
    if op in WRITING:
        for parameter, value in zip(parameters_of(op), values, strict=True):
            if parameter.is_written and isinstance(value, paddle.Tensor):
                prepare_write(f"{op}: {parameter.name}", value)


def prepare_write(what: str, written: Any) -> None:
    if (copies := running.get(threading.get_ident())) is None:
        return
    if paddle.version.major == "2":
        raise ValueError(
            f"{what} is written in place, which Paddle 2's bytecode tracer can lose. Call the op "
            "in eager mode, or use Paddle 3"
        )
    for key, (reference, version, source, cuts) in list(copies.items()):
        if (copy := reference()) is None:
            continue
        is_written = written._is_shared_buffer_with(copy)
        if cuts and copy.inplace_version == version and (written is copy or not is_written):
            for index in cuts:
                source = source[index]
            source._share_underline_tensor_to(copy)
            del copies[key]
        elif is_written or written._is_shared_buffer_with(source):
            raise ValueError(
                f"{what} is written in place, but it is or has a view from before a break in the "
                "traced graph, and such a view is a copy. Take the view after the break, or pass "
                "full_graph=True to to_static"
            )
