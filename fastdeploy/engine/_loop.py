"""Serves requests as they come and go, a step at a time.

requests -> scheduler -> packed batch -> runner -> text
                |
          block manager
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import zlib
from collections import deque
from functools import partial

from ..network import Model
from ._cache import Cache
from ._drafts import draft_from_model, draft_from_repeats
from ._forks import after_fork
from ._interrupts import uninterrupted
from ._limits import Limits
from ._outputs import OUT_OF_MEMORY, EngineStats, FinishReason
from ._request import Request, Sequence
from ._runner import Outcome, Runner
from ._scheduler import Chunk, Scheduler
from ._weights import Weights
from .prompts import PromptReader

_NO_SCORES = "its prompt cannot be scored, since the logits hold a NaN"


class Loop:
    """Only `advance` changes a request or the cache, in one thread at a time. `add` and `abort`
    leave orders for it, so they are safe anywhere, even in a finalizer during a step."""

    scheduler: Scheduler
    _runners: list[Runner]  # the model's, and then the draft model's
    _was_cut_short: bool

    def __init__(
        self, weights: Weights, draft_model: Model | None, reader: PromptReader, limits: Limits
    ) -> None:
        self.weights, self.reader, self.limits = weights, reader, limits
        self._draft_models = [draft_model] if draft_model and limits.num_draft_tokens else []
        self.request_ids = itertools.count()
        self._orders: deque[Request | int] = deque()  # a request to add, or an id to abort
        self._requests: dict[int, Request] = {}
        self._stepping, self._this_step = threading.RLock(), threading.RLock()
        self.is_lost = False
        self._num_steps = 0
        self.model = weights.current()
        self.cache = Cache([self.model, *self._draft_models], limits)
        self._start_afresh()
        after_fork(self)

    def note_fork(self) -> None:
        """The thread that was in a step does not exist in the child."""
        if self._stepping.acquire(blocking=False):
            self._stepping.release()
        else:
            self.is_lost = True

    def add(self, request: Request) -> None:
        self._orders.append(request)

    def abort(self, request_id: int) -> None:
        self._orders.append(request_id)

    def has_requests(self) -> bool:
        return any(isinstance(order, Request) for order in self._orders.copy()) or bool(
            self._requests
        )

    def stats(self) -> EngineStats:
        """It takes no lock, and so reads copies of what a step changes."""
        unfinished = {order.id for order in self._orders.copy() if isinstance(order, Request)}
        unfinished.update(self._requests.copy())
        running = {sequence.request.id for sequence in self.scheduler.running.copy()}
        return EngineStats(
            running=len(running),
            waiting=len(unfinished - running),
            used_blocks=self.scheduler.blocks.num_held,
            total_blocks=self.cache.num_blocks,
            steps=self._num_steps,
        )

    def advance(self) -> None:
        """Runs a step, or waits for the end of the one that another thread is running."""
        if self.is_lost:
            raise RuntimeError(
                "this process was forked during a step, so its requests cannot go on"
            )
        # Waiters get a lock of their own for each step. On `_stepping` they would starve.
        mine, theirs = threading.RLock(), self._this_step
        try:
            if self._stepping.acquire(blocking=False):
                mine.acquire()
                self._this_step = mine
                self._step()
                self._stepping.release()
                mine.release()
            else:
                theirs.acquire()
                theirs.release()
        except BaseException:
            # A signal's handler may raise between any two lines. An RLock knows if it is ours.
            for lock in self._stepping, mine, theirs:
                with contextlib.suppress(RuntimeError):
                    lock.release()
            raise

    def _step(self) -> None:
        if self._was_cut_short:
            self._start_afresh()
        if self._orders:
            uninterrupted(self._take_orders)
        model = self.weights.current()
        self._was_cut_short = True
        if model is not self.model:
            self._change_to(model)
        chunks = self.scheduler.plan()
        self._check_that_ranks_agree(chunks)
        try:
            outcomes = self._run(chunks) if chunks else []
        except self.model.device.out_of_memory:
            if self.model.ranks.size > 1:
                raise
            return uninterrupted(partial(self._refuse, max(chunks, key=len).sequence))
        uninterrupted(partial(self._commit, chunks, outcomes))

    def _run(self, chunks: list[Chunk]) -> list[Outcome]:
        if not self._runners or self._runners[0].caches is not self.cache.tensors[0]:
            pairs = zip([self.model, *self._draft_models], self.cache.tensors, strict=True)
            self._runners = [Runner(*pair, self.limits) for pair in pairs]
        if self._draft_models:
            draft_from_model(self._runners[1], chunks)
        elif self.limits.num_draft_tokens:
            draft_from_repeats(chunks)
        return self._runners[0].run(chunks)

    def _start_afresh(self) -> None:
        """A step that was cut short may have left anything half written, so all is read again."""
        self._runners = []
        self.scheduler = Scheduler(self.limits, self.cache)
        self.scheduler.note_new_weights(self.model.is_fixed)
        for request in self._requests.values():
            for sequence in request.unfinished():
                self.scheduler.add(sequence)
        self._was_cut_short = False

    def _change_to(self, model: Model) -> None:
        """Running requests go on with the new weights."""
        models, self._runners = [model, *self._draft_models], []
        if Cache.kind_of(models) == self.cache.kind:
            self.model, self.cache.models = model, models
            self.scheduler.note_new_weights(model.is_fixed)
        else:
            self.model, self.cache = model, Cache(models, self.limits)
            self._start_afresh()
            self._was_cut_short = True

    def _take_orders(self) -> None:
        while self._orders:
            if isinstance(order := self._orders[0], Request):
                self._requests[order.id] = order
                order.sequences = [Sequence(order, number) for number in range(order.params.n)]
                for sequence in order.sequences:
                    self.scheduler.add(sequence)
            elif order in self._requests:
                self._end(self._requests[order], "abort")
            self._orders.popleft()  # last, so that `has_requests` sees it in one place or the other

    def _check_that_ranks_agree(self, chunks: list[Chunk]) -> None:
        """Ranks with different batches would wait for each other in the layers' collectives."""
        if self.model.ranks.size > 1:
            batch = [(c.sequence.request.id, c.start, c.ids()) for c in chunks]
            with self.model.ranks.agreement("a step of LLM") as agreement:
                agreement.require_same(**{"the batch's checksum": zlib.crc32(repr(batch).encode())})

    def _commit(self, chunks: list[Chunk], outcomes: list[Outcome]) -> None:
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            sequence, request = chunk.sequence, chunk.sequence.request
            if chunk.start < sequence.prompt_len:
                request.num_read = max(request.num_read, min(chunk.end, sequence.prompt_len))
                request.prompt_logprobs += outcome.prompt_logprobs
                if any(math.isnan(score.logprob) for score in outcome.prompt_logprobs):
                    self._end(request, "error", _NO_SCORES)
                    continue
            accepted = _add_tokens(chunk, outcome)
            if self._draft_models:  # it has not read its own last draft
                sequence.lease.draft_lag = int(0 < accepted == len(chunk.drafts))
            self.scheduler.advance(sequence, chunk.end + accepted)
            if not request.max_tokens and not sequence.num_unread:
                sequence.finish("length")
            if outcome.tokens or sequence.finish_reason:
                self._report(sequence)
        for sequence in self.scheduler.too_large:
            self._refuse(sequence)
        self._num_steps += bool(chunks)
        self._was_cut_short = False

    def _refuse(self, sequence: Sequence) -> None:
        self._end(sequence.request, "error", f"its {len(sequence.tokens):,} {OUT_OF_MEMORY}")

    def _end(self, request: Request, reason: FinishReason, error: str | None = None) -> None:
        for sequence in request.unfinished():
            sequence.finish(reason, error)
            self._report(sequence)

    def _report(self, sequence: Sequence) -> None:
        sequence.send_news()
        if not sequence.finish_reason:
            return
        self.scheduler.remove(sequence)
        if sequence.request.is_finished:
            del self._requests[sequence.request.id]
            sequence.request.sequences = []  # a cycle, which would wait for the collector


def _add_tokens(chunk: Chunk, outcome: Outcome) -> int:
    """Adds the drawn tokens for as long as they follow the drafts. Returns how many drafts held."""
    for place, token in enumerate(outcome.tokens):
        chunk.sequence.add(token, outcome.logprobs[place] if outcome.logprobs else None)
        if chunk.sequence.finish_reason or [token] != chunk.drafts[place : place + 1]:
            return place
    return 0
