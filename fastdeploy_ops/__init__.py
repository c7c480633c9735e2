"""The whole package, under a name that is ours also where FastDeploy is installed.

Where `fastdeploy` is ours, `fastdeploy_ops.x` is the very module `fastdeploy.x`. Where it is
FastDeploy's, the same files are loaded under this name, which is why their imports are relative.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["LLM", "SamplingParams", "stand_in"]


class _Aliases:
    """Imports `fastdeploy_ops.x` as `fastdeploy.x`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        if (
            package != __name__
            or rest == "__main__"
            or not importlib.util.find_spec(f"fastdeploy.{rest}")
        ):
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns what sys.modules holds once this has run.
        own_name = "fastdeploy" + module.__name__.removeprefix(__name__)
        sys.modules[module.__name__] = importlib.import_module(own_name)


def _is_ours(folder: Path) -> bool:
    return (folder / "_binding/dispatch.py").is_file()


def _own_folder() -> Path:
    """As installed, or in a checkout."""
    parent = Path(__file__).parents[1]
    return next(
        filter(_is_ours, [parent / "fastdeploy_ops_home/fastdeploy", parent / "fastdeploy"])
    )


if importlib.util.find_spec("fastdeploy") is None:  # no .pth file was read, as under pip's --target
    sys.path.append(str(_own_folder().parent))
_origin = getattr(importlib.util.find_spec("fastdeploy"), "origin", None)
if _origin and _is_ours(Path(_origin).parent):
    __path__ = [str(Path(_origin).parent)]
    sys.meta_path.insert(0, _Aliases())
else:
    __path__ = [str(_own_folder())]

if TYPE_CHECKING:
    from fastdeploy._stand_in import stand_in
    from fastdeploy.engine import LLM, SamplingParams
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "._stand_in" if name == "stand_in" else ".engine"
        return getattr(importlib.import_module(module, __name__), name)
