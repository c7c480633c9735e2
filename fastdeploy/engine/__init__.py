"""Text generation with continuous batching, built from the ops."""

from .._binding import paddle_import as _paddle_import  # noqa: F401
from ._llm import LLM
from ._outputs import CompletionOutput, RequestOutput, StreamOutput, TokenLogprobs
from ._params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "StreamOutput",
    "TokenLogprobs",
]
