"""Continuous batching: who runs in each step. A freed slot goes to the next request at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from ..models._language_model import LanguageModel
from ._batch import Batch
from ._outputs import StreamOutput
from ._request import Request
from ._speculation import SpeculativeBatch


class Scheduler:
    """Holds all that changes during one call, so a call that fails leaves nothing behind."""

    def __init__(
        self,
        model: LanguageModel,
        requests: Iterable[Request],
        max_num_seqs: int,
        max_num_batched_tokens: int,
        num_drafts: int,
    ) -> None:
        self._model, self._budget, self._num_drafts = model, max_num_batched_tokens, num_drafts
        self._waiting = deque(requests)
        self._running: list[Request] = []
        self._batch: Batch | None = None
        self.work_left = sum(request.work_left for request in self._waiting)
        # Sized for these requests, not for the model's whole context.
        self._free_slots = list(range(min(max_num_seqs, len(self._waiting))))
        length = max(len(r.prompt_ids) + r.max_tokens for r in self._waiting)
        self._caches = model.decoder.new_caches(len(self._free_slots), length)

    def step(self) -> list[StreamOutput]:
        self._model.settle()
        plan = self._plan()
        if self._batch is None or not self._batch.can_run(plan):
            self._batch = self._new_batch(plan)
        news = []
        for (request, count), drawn in zip(plan.items(), self._batch.step(), strict=True):
            work_before = request.work_left
            request.num_cached += count + len(drawn.tokens) - 1
            # A token drawn in the middle of a prompt means nothing.
            if not request.unread_prompt:
                for token in drawn.tokens:
                    if not request.finish_reason:
                        request.add(token, drawn.logprobs)
                news.append(request.take_news())
            self.work_left -= work_before - request.work_left
            if request.finish_reason:
                self._running.remove(request)
                self._free_slots.append(request.slot)
        return news

    def _plan(self) -> dict[Request, int]:
        """Each decode gets a token, and prompts share the rest of the budget in order."""
        while self._waiting and self._free_slots:
            self._running.append(self._waiting.popleft())
            self._running[-1].slot = self._free_slots.pop()
        plan = {request: 1 for request in self._running if not request.unread_prompt}
        room = self._budget - len(plan)
        for request in self._running:
            if request not in plan and room > 0:
                plan[request] = min(request.unread_prompt, room)
                room -= plan[request]
        return plan

    def _new_batch(self, plan: dict[Request, int]) -> Batch:
        # verify_drafts reports no log-probabilities.
        if self._num_drafts and all(request.params.logprobs is None for request in plan):
            return SpeculativeBatch(self._model, self._caches, plan, self._num_drafts)
        return Batch(self._model, self._caches, plan)
