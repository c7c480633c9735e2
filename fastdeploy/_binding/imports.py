"""Waits for the user to import a framework, which is slow to load and changes the process."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def when_imported(package: str, action: Callable[[], object]) -> None:
    """Runs `action` now if `package` is loaded, and otherwise as the last step of its import."""
    if sys.modules.get(package) is not None:
        _run(action)
        return
    _watcher.actions.setdefault(package, []).append(action)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


class _Watcher:
    """Finds nothing by itself. It adds a step to the loader that the other finders choose."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], object]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                for action in self.actions.pop(module.__name__, ()):
                    _run(action)

            spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec


def _run(action: Callable[[], object]) -> None:
    try:
        action()
    except ImportError as error:
        # The user may never pass us a tensor of this framework. A call that does raises the error.
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


_watcher = _Watcher()
