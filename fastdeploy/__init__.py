"""Kernels for the token path of LLM inference. The ops are in `fastdeploy.ops.gpu`."""

from typing import TYPE_CHECKING

__all__ = ["LLM", "SamplingParams"]

if TYPE_CHECKING:
    from .engine import LLM, SamplingParams
else:

    def __getattr__(name: str) -> object:
        # Only on request, so that the ops import quickly.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import engine

        return getattr(engine, name)
