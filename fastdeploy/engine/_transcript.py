"""A completion's text: where a stop string ends it, and how much of it may be streamed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ._text import Detokenizer
from .params import SamplingParams


class Transcript:
    """
    Args:
        special_stops: The special tokens that stop strings name, by id. Their text is matched like
            any other, and left out only when it is read.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        special_stops: Mapping[int, str],
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt_ids, params.skip_special_tokens)
        self._stops, self._keeps_stop = params.stop, params.include_stop_str_in_output
        self._special_stops = special_stops if params.skip_special_tokens else {}
        self._text = ""
        self._hidden: list[range] = []
        self._num_streamed = 0

    def add(self, token: int | None, is_last: bool, may_end: Callable[[str], bool]) -> bool:
        """Returns whether the token completed a stop string, at which the text `may_end`."""
        before = len(self._text)
        self._text += self._detokenizer.add(token, is_last)
        if token is not None and (special := self._special_stops.get(token)):
            self._hidden.append(range(len(self._text), len(self._text) + len(special)))
            self._text += special
        for start, end in sorted(self._stops_past(before)):
            if may_end(text := self._text[: end if self._keeps_stop else start]):
                self._text = text
                return True
        return False

    def whole(self) -> str:
        return self._shown(0, len(self._text))

    def take_new(self, is_last: bool) -> str:
        """What has been added since the last call, less an end that could begin a stop string."""
        start, end = self._num_streamed, len(self._text)
        if self._stops and not (is_last or self._keeps_stop):
            end = next(filter(self._could_begin_a_stop, range(start, end)), end)
        self._num_streamed = end
        return self._shown(start, end)

    def _stops_past(self, place: int) -> Iterator[tuple[int, int]]:
        for stop in self._stops:
            start = max(place - len(stop), -1)
            while (start := self._text.find(stop, start + 1)) >= 0:
                yield start, start + len(stop)

    def _could_begin_a_stop(self, start: int) -> bool:
        return any(stop.startswith(self._text[start:]) for stop in self._stops)

    def _shown(self, start: int, end: int) -> str:
        pieces = []
        for span in self._hidden:
            pieces.append(self._text[start : min(span.start, end)])
            start = max(start, span.stop)
        return "".join(pieces) + self._text[start:end]
