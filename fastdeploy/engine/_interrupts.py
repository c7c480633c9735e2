"""Keeps signal handlers out of bookkeeping that other calls depend on. Any of them may raise."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds enums, at many times the cost
import threading
from collections.abc import Callable
from itertools import compress
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = sorted(_signal.valid_signals())


class _Postponed:
    """A handler for all signals that have one. An exception from a handler that is already back can
    leave it in place for another signal, and it then passes that one on."""

    def __init__(self) -> None:
        handlers = list(map(_signal.getsignal, _SIGNALS))
        self.handlers = dict(
            compress(zip(_SIGNALS, handlers, strict=True), map(callable, handlers))
        )
        self.is_holding = True
        self.held: list[tuple[int, Any]] = []

    def __call__(self, number: int, frame: Any) -> None:
        if self.is_holding:
            self.held.append((number, frame))
        else:
            self.handlers[number](number, frame)


def uninterrupted(work: Callable[[], T]) -> T:
    """Runs `work`, which must be short. A signal that comes meanwhile takes effect after it."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    postponed = _Postponed()
    try:
        for number in postponed.handlers:
            _signal.signal(number, postponed)
        return work()
    finally:
        postponed.is_holding = False
        for number, handler in postponed.handlers.items():
            _signal.signal(number, handler)
        for arrival in postponed.held:
            postponed(*arrival)
