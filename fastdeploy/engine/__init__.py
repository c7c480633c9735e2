"""Text generation with continuous batching, built from the ops."""

from fastdeploy.engine._llm import LLM
from fastdeploy.engine._outputs import CompletionOutput, RequestOutput, StreamOutput, TokenLogprobs
from fastdeploy.engine._params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "StreamOutput",
    "TokenLogprobs",
]
