"""One call of `generate`, `stream` or `chat`, on a loop that other calls share."""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, TypeAlias

from ._intake import make_request
from ._loop import Loop
from ._outputs import CompletionOutput, RequestOutput, StreamOutput, error_of
from ._request import Request
from .params import SamplingParams
from .prompts import ChatIds, Prompt

Prompts: TypeAlias = Prompt | Iterable[Prompt]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
OnProgress: TypeAlias = Callable[[int, int], object] | None
OnError: TypeAlias = Literal["raise", "return"]


class Call:
    """It checks every prompt at once, but hands the loop only as many as can run. So a long list,
    or an iterator that nobody reads, does not hold up other calls.

    Args:
        encode: Makes a prompt of each item of `prompts`, given the name that an error calls it by.
    """

    def __init__(
        self,
        loop: Loop,
        prompts: Sequence[Any],
        params: Params,
        on_error: OnError,
        encode: Callable[[Any, str], Prompt] | None = None,
    ) -> None:
        if on_error not in ("raise", "return"):
            raise ValueError(f"on_error must be 'raise' or 'return', got {on_error!r}")
        self._loop, self._raises = loop, on_error == "raise"
        self._news: deque[StreamOutput] = deque()
        self._unsent: deque[Request] = deque()
        self._sent: dict[int, Request] = {}
        self._refusals: list[StreamOutput] = []
        owner = object()
        for index, options in enumerate(_for_each(params, len(prompts))):
            try:
                prompt = encode(prompts[index], f"prompts[{index}]") if encode else prompts[index]
                self._unsent.append(make_request(loop, prompt, options, self._news, index, owner))
            except (TypeError, ValueError) as error:
                if self._raises:
                    raise
                given = prompts[index] if isinstance(prompts[index], str) else []
                self._refusals += _refusal(index, next(loop.request_ids), given, options, error)

    def results(self) -> list[RequestOutput]:
        finished = {item.index: item.result for item in self.run(None) if item.result}
        return [finished[index] for index in range(len(finished))]

    def run(self, on_progress: OnProgress) -> Generator[StreamOutput]:
        total, finished = sum(request.work for request in self._unsent), 0
        yield from self._refusals
        try:
            while self._unsent or self._sent:
                self._send_more()
                if not self._news:
                    self._loop.advance()
                if on_progress:
                    on_progress(finished + sum(r.work_done for r in self._sent.values()), total)
                while self._news:
                    item = self._news.popleft()
                    if self._raises and (error := self._sent[item.request_id].error):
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


def _refusal(
    index: int, request_id: int, prompt: str | list[int], params: SamplingParams, error: Exception
) -> list[StreamOutput]:
    """The news of a prompt that was refused before any work, as if each completion had failed."""
    count, wants_scores = int(params.n), params.logprobs is not None
    failed = CompletionOutput("", [], "error", [] if wants_scores else None, str(error))
    results = [None] * (count - 1) + [RequestOutput(prompt, [], failed, [failed] * count, None, 0)]
    return [
        StreamOutput(index, "", [], result, request_id, number, failed.logprobs, "error")
        for number, result in enumerate(results)
    ]


def as_list(prompts: Any) -> list[Any]:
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
