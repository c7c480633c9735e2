"""Keeps Ctrl-C out of bookkeeping that other calls depend on."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable


def uninterrupted(work: Callable[[], None]) -> None:
    """Runs `work`, which must be short. A Ctrl-C that comes meanwhile takes effect after it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work()
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        work()
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])
