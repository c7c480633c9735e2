"""A step that also checks guesses: what followed each request's latest tokens the last time."""

from __future__ import annotations

from collections.abc import Mapping

from ..models._language_model import LanguageModel
from ..models.step import Caches
from ..ops import gpu as ops
from ._batch import Batch, Drawn
from ._request import Request
from ._upload import vector

_LONGEST_NGRAM = 4


class SpeculativeBatch(Batch):
    """Rows advance unevenly, which `update_inputs` cannot express, so it lasts for one step.

    A rejected draft's keys and values stay in the cache, past the length that the next step gives.
    """

    def __init__(
        self, model: LanguageModel, caches: Caches, plan: Mapping[Request, int], num_drafts: int
    ) -> None:
        super().__init__(model, caches, plan, spare=num_drafts)
        self.num_drafts = num_drafts

    def can_run(self, plan: Mapping[Request, int]) -> bool:
        return False

    def step(self) -> list[Drawn]:
        this_time, encoder, decoder = self.this_time, self.encoder, self.decoder
        drafts = self.input_ids[:, : 1 + self.num_drafts].clone()
        prompts, history = self._history(spare=0)
        ops.ngram_match(
            prompts,
            vector([len(r.prompt_ids) for r in self.requests], "int64"),
            history,
            self.step_idx,
            vector([self._most_drafts(r) for r in self.requests], "int32"),
            drafts,
            this_time,
            encoder,
            decoder,
            vector([r.max_tokens for r in self.requests], "int64"),
            _LONGEST_NGRAM,
            self.num_drafts,
            token_budget=self.num_tokens + len(self.requests) * (self.num_drafts + 2),
        )
        ids, rows, cu_seqlens, _ = ops.speculate_get_padding_offset(
            self.input_ids, drafts, *self._padding(this_time), this_time, encoder
        )
        self.num_tokens = ids.shape[0]
        hidden = self._run_layers(ids, rows, cu_seqlens)

        num_logits = ops.speculate_get_seq_lens_output(this_time, encoder, decoder)
        offsets, _ = ops.speculate_get_output_padding_offset(
            *self._padding(num_logits), num_logits, self.width
        )
        kept = ops.rebuild_padding(
            hidden,
            cu_seqlens,
            this_time,
            decoder,
            encoder,
            offsets,
            self.width,
            num_tokens=offsets.shape[0],
        )
        tokens, counts = ops.verify_drafts(
            self.model.logits(kept), drafts[:, 1:], num_logits, **self.options
        )
        accepted = zip(tokens.numpy().tolist(), counts.numpy().tolist(), strict=True)
        return [Drawn(row[: max(count, 1)]) for row, count in accepted]

    def _most_drafts(self, request: Request) -> int:
        """One set of options serves all of a row's positions, so none may lie past min_tokens."""
        banned_for = request.tokens_until_it_may_stop
        return min(self.num_drafts, banned_for - 1) if banned_for else self.num_drafts
