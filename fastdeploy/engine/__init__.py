"""Text generation with continuous batching, built from the ops. Start reading at `_loop.py`."""

from ._engine import Engine
from ._llm import LLM
from ._outputs import (
    CompletionOutput,
    EngineStats,
    RequestError,
    RequestOutput,
    StreamOutput,
    TokenLogprobs,
)
from .params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Engine",
    "EngineStats",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StreamOutput",
    "TokenLogprobs",
]
