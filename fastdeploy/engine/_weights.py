"""The model that an `LLM` and its engines run."""

from __future__ import annotations

import threading
from typing import Any

from ..network import Model
from ._forks import after_fork


class Weights:
    """Until someone asks for the Paddle layers, nothing can change it, and nothing is checked."""

    def __init__(self, model: Model) -> None:
        self._model, self._may_have_changed = model, False
        self._mirror: Any = None
        self._lock = threading.RLock()
        after_fork(self)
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
            self._may_have_changed = True
            return self._mirror.lend()

    def expect_changes(self) -> None:
        """A user who holds the layers may have changed them since the last call."""
        self._may_have_changed = self._mirror is not None

    def current(self) -> Model:
        """The same object for as long as its results are the same, unless it is not `is_fixed`."""
        if self._may_have_changed:
            with self._lock:
                assert self._mirror
                self._model = self._mirror.runnable()
                self._may_have_changed = False
        return self._model
