"""Takes requests in, whether from HTTP or from a file, and hands each its news.

Three kinds of thread share the work. The event loop owns this object and its jobs, one thread runs
the engine's steps, and a few read requests, which can take long.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ._chat import Chat
from ._completion import Completion
from ._driver import Driver, News
from ._errors import ApiError, log
from ._exchange import Exchange
from ._job import Job
from ._json import Json
from ._metrics import Metrics
from ._model import ServedModel

T = TypeVar("T")

EXCHANGES: Mapping[str, Callable[[Json, ServedModel], Exchange]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
}
_NUM_READERS = 4
# A step takes the interpreter back after each op. At Python's 5 ms, one busy template would make
# it several times as long.
_SWITCH_SECONDS = 0.0002


class Service:
    """
    Attributes:
        refusal: Why it takes no more requests, once the engine has failed or its time is up.
    """

    def __init__(self, model: ServedModel, driver: Driver, max_requests: int) -> None:
        self.model, self.max_requests, self._driver = model, max_requests, driver
        self.refusal: str | None = None
        self.has_failed = False
        self._jobs: dict[int, Job] = {}
        self._numbers = itertools.count()
        self._readers = ThreadPoolExecutor(_NUM_READERS)
        self.metrics = Metrics(driver.engine, self._jobs)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sys.setswitchinterval(_SWITCH_SECONDS)
        loop = asyncio.get_running_loop()

        def report(news: News) -> None:
            loop.call_soon_threadsafe(self._deliver, news)

        with ThreadPoolExecutor(1) as thread, self._readers:
            steps = loop.run_in_executor(thread, self._driver.run, report)
            steps.add_done_callback(self._note_failure)
            try:
                yield
            finally:
                self._driver.stop()

    @contextlib.contextmanager
    def job(self) -> Iterator[Job]:
        """A place in the queue. Leaving the block ends whatever still runs."""
        if self.refusal:
            raise ApiError(503, self.refusal)
        if len(self._jobs) >= self.max_requests:
            message = f"the server has its {self.max_requests} requests: try again soon"
            raise ApiError(429, message, code="rate_limit_exceeded")
        number = next(self._numbers)
        release = functools.partial(self._jobs.pop, number, None)
        self._jobs[number] = job = Job(number, self._driver, self.metrics, release)
        try:
            yield job
        finally:
            job.end()

    async def read(self, work: Callable[[], T]) -> T:
        """Runs `work`, which parses, renders, tokenizes or compiles, beside the steps."""
        return await asyncio.get_running_loop().run_in_executor(self._readers, work)

    def close(self, status: int, why: str) -> None:
        """Ends every open request with an error."""
        self.refusal = why
        for job in list(self._jobs.values()):
            job.end(ApiError(status, why))

    def _deliver(self, news: News) -> None:
        for (number, place), item in news:
            if not isinstance(item, ValueError):
                self.metrics.count_tokens(item)
            if job := self._jobs.get(number):
                job.receive(place, item)

    def _note_failure(self, steps: asyncio.Future[None]) -> None:
        if error := steps.exception():
            log.error("the engine has failed", exc_info=error)
            self.has_failed = True
            self.close(500, "the engine has failed, and its log says why")
