"""One call of `generate`, `stream` or `chat`, on a loop that other calls share."""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from ._intake import make_request
from ._loop import Loop
from ._outputs import StreamOutput, error_of
from ._request import Request
from .params import SamplingParams
from .prompts import ChatIds, Prompt

Prompts: TypeAlias = Prompt | Iterable[Prompt]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
OnProgress: TypeAlias = Callable[[int, int], object] | None


class Call:
    """It checks every prompt at once, but hands the loop only as many as can run. So a long list,
    or an iterator that nobody reads, does not hold up other calls."""

    def __init__(self, loop: Loop, prompts: Prompts, params: Params) -> None:
        self._loop = loop
        self._news: deque[StreamOutput] = deque()
        listed, owner = _as_list(prompts), object()
        self._unsent = deque(
            make_request(loop, prompt, options, self._news, index, owner)
            for index, (prompt, options) in enumerate(
                zip(listed, _for_each(params, len(listed)), strict=True)
            )
        )
        self._sent: dict[int, Request] = {}

    def run(self, on_progress: OnProgress) -> Generator[StreamOutput]:
        total, finished = sum(request.work for request in self._unsent), 0
        try:
            while self._unsent or self._sent:
                self._send_more()
                if not self._news:
                    self._loop.advance()
                if on_progress:
                    on_progress(finished + sum(r.work_done for r in self._sent.values()), total)
                while self._news:
                    item = self._news.popleft()
                    if error := self._sent[item.request_id].error:
                        raise error_of(item.index, error)
                    if item.result:
                        finished += self._sent.pop(item.request_id).work
                    yield item
        finally:
            for request_id in self._sent:
                self._loop.abort(request_id)

    def _send_more(self) -> None:
        while self._unsent and len(self._sent) < self._loop.limits.max_num_seqs:
            request = self._unsent.popleft()
            self._sent[request.id] = request
            self._loop.add(request)


def _as_list(prompts: Any) -> list[Any]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str | bytes | Mapping | ChatIds) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    is_one = listed and (isinstance(listed[0], Integral) or getattr(listed[0], "ndim", None) == 0)
    return [listed] if is_one else listed


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise TypeError(f"expected SamplingParams or a list of them, got {reprlib.repr(params)}")
    if len(params) != count:
        raise ValueError(f"there are {count} prompts but {len(params)} SamplingParams")
    return params
