"""The loop, for a caller who adds requests and runs the steps."""

from __future__ import annotations

import contextlib
from collections import deque

from ._intake import make_request
from ._loop import Loop
from ._outputs import EngineStats, StreamOutput
from .params import SamplingParams
from .prompts import Prompt


class Engine:
    """A queue of requests and a cache, from `LLM.engine()`.

    Any thread may call any method, and only `step` waits for a step that is running.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._news: deque[StreamOutput] = deque()

    def add_request(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> int:
        """Queues a prompt for the next step, and returns its id.

        Raises:
            ValueError: If the prompt or its options are bad, or the cache could never hold it.
        """
        request = make_request(self._loop, prompt, sampling_params, self._news)
        self._loop.weights.expect_changes()
        self._loop.add(request)
        return request.id

    def abort(self, request_id: int) -> None:
        """Ends a request in the next step, with the reason "abort", unless it has finished."""
        self._loop.abort(request_id)

    def has_unfinished_requests(self) -> bool:
        return self._loop.has_requests() or bool(self._news)

    def stats(self) -> EngineStats:
        return self._loop.stats()

    def step(self) -> list[StreamOutput]:
        """Runs the model once, and returns what that added to each completion.

        A step that is cut short by Ctrl-C or an exception is made up for by the next ones.
        """
        self._loop.advance()
        news = []
        with contextlib.suppress(IndexError):  # not a test, since another thread may take the last
            while True:
                news.append(self._news.popleft())
        return news
