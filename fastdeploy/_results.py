"""The results that have named fields, which an op and its reference both return."""

from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result", bound=tuple[Any, ...])


class Sampled(NamedTuple):
    ids: Any
    logprob: Any
    rank: Any
    top_ids: Any
    top_logprobs: Any


class Scored(NamedTuple):
    logprob: Any
    rank: Any


class Verified(NamedTuple):
    ids: Any
    counts: Any


def named(kind: type[Result], tensors: list[Any]) -> Result:
    """Paddle 3's bytecode tracer turns a call of the class into a plain tuple, Paddle 2's source
    tracer breaks `_make`, and PyTorch 2.7 cannot compile `tuple.__new__`.
    """
    is_paddles = hasattr(tensors[0], "stop_gradient")
    return tuple.__new__(kind, tensors) if is_paddles else kind(*tensors)
