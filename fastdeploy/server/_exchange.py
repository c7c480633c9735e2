"""What chats and completions share: one checked request, and the frame of its answer."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

from ..engine import RequestOutput, SamplingParams, StreamOutput, TokenLogprobs
from ._errors import ApiError
from ._fields import Request
from ._json import Json
from ._model import ServedModel


class Piece(NamedTuple):
    """A part of one choice, or all of it."""

    number: int  # of the choice: a prompt's `n` come before the next prompt's
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: str | None


class Exchange(ABC):
    """A subclass checks its fields when it is made, and sets `prompts` and `params`."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    prompts: list[list[int]]
    params: SamplingParams

    def __init__(self, request: Request, model: ServedModel) -> None:
        model.check_name(request.model)
        self.streams = self.goes_by_steps = request.stream
        self._reports_usage = request.stream_options.include_usage
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model.name,
        }
        self._results: dict[int, RequestOutput] = {}  # by prompt

    @abstractmethod
    def _choice(self, piece: Piece) -> Json:
        """A whole choice."""

    @abstractmethod
    def _deltas(self, piece: Piece) -> Iterator[Json]:
        """The choice of each chunk that a piece makes."""

    def whole(self, news: Iterable[tuple[int, StreamOutput]]) -> Json:
        pieces = [piece for place, item in news for piece in self._pieces(place, item)]
        choices = [self._choice(piece) for piece in sorted(pieces, key=lambda p: p.number)]
        return self._head | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def chunks(self, place: int, item: StreamOutput) -> Iterator[Json]:
        """What there is to stream of the news about the prompt at `place`."""
        head = self._head | {"object": self.CHUNK_OBJECT}
        if self._reports_usage:
            head["usage"] = None
        for piece in self._pieces(place, item):
            yield from (head | {"choices": [delta]} for delta in self._deltas(piece))
        if self._reports_usage and len(self._results) == len(self.prompts):
            yield head | {"choices": [], "usage": self._usage()}

    def _pieces(self, place: int, item: StreamOutput) -> list[Piece]:
        first, completions = place * self.params.n, item.result.completions if item.result else []
        for completion in completions:
            if completion.error:
                raise ApiError(500, f"the request could not go on: {completion.error}")
        if item.result:
            self._results[place] = item.result
        if not self.goes_by_steps:
            return [
                Piece(number, each.text, each.token_ids, each.logprobs, each.finish_reason)
                for number, each in enumerate(completions, first)
            ]
        if item.finish_reason == "error":  # its cause comes with the result
            return []
        number = first + item.completion
        return [Piece(number, item.text, item.token_ids, item.logprobs, item.finish_reason)]

    def _usage(self) -> Json:
        results = self._results.values()
        read = sum(map(len, self.prompts))
        written = sum(len(each.token_ids) for result in results for each in result.completions)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in results)},
        }
