"""The model that an `LLM` and its engines run."""

from __future__ import annotations

import threading
from typing import Any

from ..network import Model
from ._forks import after_fork, watch_generator


class Weights:
    """Until someone asks for the Paddle layers, nothing can change it, and nothing is checked."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._doubts = self._checked = 0  # counts, so that one raised during a check is not lost
        self._mirror: Any = None
        self._lock = threading.RLock()
        after_fork(self)
        watch_generator(model.device)  # a server may fork before its first request
        if not model.is_fixed:
            self.layers()

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.current(),)

    def note_fork(self) -> None:
        self._lock = threading.RLock()

    def layers(self) -> Any:
        from ..models.mirror import Mirror  # it needs Paddle

        with self._lock:
            self._mirror = self._mirror or Mirror(self._model)
            self.expect_changes()
            return self._mirror.lend()

    def expect_changes(self) -> None:
        """A user who holds the layers may have changed them since the last call."""
        self._doubts += self._mirror is not None

    def current(self) -> Model:
        """The same object for as long as its results are the same, unless it is not `is_fixed`."""
        if self._checked != self._doubts:
            with self._lock:
                doubts = self._doubts
                self._model, self._checked = self._mirror.runnable(), doubts
        return self._model
