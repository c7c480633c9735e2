"""One request's way through the engine, as the event loop sees it."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from ..engine import StreamOutput
from ._driver import Driver
from ._errors import ApiError
from ._exchange import Exchange
from ._json import Json
from ._metrics import Metrics

MOST_UNREAD = 4096  # pieces of a stream, beyond those that its socket holds
_MOST_AT_ONCE = 32  # pieces that are written before other clients get a turn


class Job:
    """`release` gives up its place in the queue, as soon as the engine has no more to do for it."""

    def __init__(
        self, number: int, driver: Driver, metrics: Metrics, release: Callable[[], object]
    ) -> None:
        self._number, self._driver, self._metrics, self._release = number, driver, metrics, release
        self._unfinished: set[int] = set()  # places of prompts
        self._unread: deque[tuple[int, StreamOutput]] = deque()
        self._has_news, self._wants_steps = asyncio.Event(), False
        self._error: ApiError | None = None
        self._arrival = time.monotonic()
        self._last_tokens: dict[tuple[int, int], float] = {}  # when each choice got its last

    async def whole(self, exchange: Exchange) -> Json:
        news = [each async for some in self._run(exchange) for each in some]
        return await asyncio.to_thread(exchange.whole, news)  # many logprobs take a while

    async def chunks(self, exchange: Exchange) -> AsyncIterator[list[Json]]:
        def write(news: list[tuple[int, StreamOutput]]) -> list[Json]:
            return [chunk for each in news for chunk in exchange.chunks(*each)]

        async for news in self._run(exchange):
            yield write(news) if exchange.goes_by_steps else await asyncio.to_thread(write, news)

    def receive(self, place: int, item: StreamOutput | ValueError) -> None:
        if isinstance(item, ValueError):
            return self.end(ApiError(400, str(item), "max_tokens", "context_length_exceeded"))
        if len(self._unread) >= MOST_UNREAD:
            self._unread.clear()
            return self.end(ApiError(408, f"the client fell {MOST_UNREAD:,} tokens behind"))
        if item.token_ids:
            self._time_token((place, item.completion))
        if self._wants_steps or item.result:
            self._unread.append((place, item))
            self._has_news.set()
        if item.result:
            self._unfinished.remove(place)
            if not self._unfinished:
                self._release()

    def end(self, error: ApiError | None = None) -> None:
        while self._unfinished:
            self._driver.abort((self._number, self._unfinished.pop()))
        self._error = error
        self._has_news.set()
        self._release()

    async def _run(self, exchange: Exchange) -> AsyncIterator[list[tuple[int, StreamOutput]]]:
        self._wants_steps = exchange.goes_by_steps
        for place, prompt in enumerate(() if self._error else exchange.prompts):
            self._unfinished.add(place)
            self._driver.add((self._number, place), prompt, exchange.params)
        while self._unfinished or self._unread:
            if self._unread:
                yield self._take_some()
                if self._unread:
                    await asyncio.sleep(0)
            else:
                self._has_news.clear()
                await self._has_news.wait()
        if self._error:
            raise self._error

    def _take_some(self) -> list[tuple[int, StreamOutput]]:
        """A result may hold an error, so what came before it goes out first."""
        some = [self._unread.popleft()]
        while self._unread and len(some) < _MOST_AT_ONCE and not self._unread[0][1].result:
            some.append(self._unread.popleft())
        return some

    def _time_token(self, choice: tuple[int, int]) -> None:
        now = time.monotonic()
        if not self._last_tokens:
            self._metrics.first_token.observe(now - self._arrival)
        elif choice in self._last_tokens:
            self._metrics.between_tokens.observe(now - self._last_tokens[choice])
        self._last_tokens[choice] = now
