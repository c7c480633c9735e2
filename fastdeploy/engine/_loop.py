"""Serves requests as they come and go, a step at a time.

requests -> scheduler -> packed batch -> runner -> text
                |
          block manager
"""

from __future__ import annotations

import itertools
import math
import threading
import zlib
from collections import deque
from functools import partial

from .._binding.paddle_device import on_device
from ..models.packed import PackedModel
from ._drafts import draft_from_model, draft_from_repeats
from ._interrupts import uninterrupted
from ._outputs import FinishReason
from ._request import Request, Sequence
from ._runner import Outcome, Runner
from ._scheduler import Chunk, Limits, Scheduler
from .prompts import PromptReader


class Loop:
    """Only `advance` changes a request or the cache, in one thread at a time. `add` and `abort`
    leave orders for it, so they are safe anywhere, even in a finalizer during a step."""

    def __init__(
        self,
        model: PackedModel,
        draft_model: PackedModel | None,
        reader: PromptReader,
        limits: Limits,
    ) -> None:
        if limits.num_draft_tokens and not model.can_rewind:
            raise ValueError(
                "num_draft_tokens needs a model without Mamba layers, "
                "whose state cannot take back a rejected token"
            )
        self.model, self.reader, self.limits = model, reader, limits
        self._draft_model = draft_model if limits.num_draft_tokens else None
        self.request_ids = itertools.count()
        self._orders: deque[Request | int] = deque()  # a request to add, or an id to abort
        self._requests: dict[int, Request] = {}
        self._stepping, self._this_step = threading.Lock(), threading.Lock()
        self._device = model.device_name()
        self._was_cut_short = False
        with on_device(self._device):
            self._start_afresh()

    def add(self, request: Request) -> None:
        self._orders.append(request)

    def abort(self, request_id: int) -> None:
        self._orders.append(request_id)

    def has_requests(self) -> bool:
        return any(isinstance(order, Request) for order in self._orders.copy()) or bool(
            self._requests
        )

    def advance(self) -> None:
        """Runs a step, or waits for the end of the one that another thread is running."""
        if self._stepping.locked():
            with self._this_step:
                return
        # Waiters get a lock of their own for each step. On `_stepping` they would starve.
        this_step = threading.Lock()
        with this_step, self._stepping, on_device(self._device):
            self._this_step = this_step
            self._step()

    def _step(self) -> None:
        if self._was_cut_short:
            self._start_afresh()
        if self._orders:
            uninterrupted(self._take_orders)
        self._was_cut_short = True
        self.scheduler.note_weights(self.model.settle())
        chunks = self.scheduler.plan()
        self._reserve_caches()
        if self._drafter:
            self._drafter.model.settle()
            draft_from_model(self._drafter, chunks)
        else:
            draft_from_repeats(chunks)
        self._check_that_ranks_agree(chunks)
        outcomes = self._runner.run(chunks) if chunks else []
        uninterrupted(partial(self._commit, chunks, outcomes))

    def _start_afresh(self) -> None:
        """A step that was cut short may have left anything half written, so all is read again."""
        self.scheduler = Scheduler(self.limits, self.model.can_rewind)
        self._runner = Runner(self.model)
        self._drafter = Runner(self._draft_model) if self._draft_model else None
        for request in self._requests.values():
            for sequence in request.unfinished():
                self.scheduler.add(sequence)
        self._reserve_caches()
        self._was_cut_short = False

    def _reserve_caches(self) -> None:
        for runner in filter(None, [self._runner, self._drafter]):
            runner.reserve(self.scheduler.num_slots, self.scheduler.blocks.capacity)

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
            request.num_read = max(request.num_read, min(chunk.end, sequence.prompt_len))
            request.prompt_logprobs += outcome.prompt_logprobs
            if any(math.isnan(score.logprob) for score in outcome.prompt_logprobs):
                self._end(
                    request, "error", "its prompt cannot be scored, since the logits hold a NaN"
                )
                continue
            accepted = _add_tokens(chunk, outcome)
            # A draft model has not read its own last draft.
            sequence.lease.draft_lag = int(
                bool(self._drafter) and 0 < accepted == len(chunk.drafts)
            )
            self.scheduler.advance(sequence, chunk.end + accepted)
            if not request.max_tokens and not sequence.num_unread:
                sequence.finish("length")
            if outcome.tokens or sequence.finish_reason:
                self._report(sequence)
        self._was_cut_short = False

    def _end(self, request: Request, reason: FinishReason, error: str | None = None) -> None:
        for sequence in request.unfinished():
            sequence.finish(reason, error)
            self._report(sequence)

    def _report(self, sequence: Sequence) -> None:
        sequence.send_news()
        if sequence.finish_reason:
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
