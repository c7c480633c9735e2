"""One step on the device. This is the file to read to see the ops in use:

pack -> embed -> layers -> rebuild_padding -> head -> sample
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .._binding import Tensor
from ..models.packed import PackedModel
from ..models.step import Caches
from ._batch import Batch
from ._blocks import BLOCK_SIZE
from ._outputs import TokenLogprobs
from ._sampler import Draw, draw_tokens, score_tokens
from ._scheduler import Chunk
from ._upload import vector

# The logits of a whole prompt could be larger than the model.
_SCORED_AT_ONCE = 64


@dataclass(slots=True)
class Outcome:
    """What a step gave for one chunk."""

    tokens: list[int] = field(default_factory=list)  # one for each of its draws
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # of those, if asked for
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)


class Runner:
    """A model and its caches. It changes no sequence."""

    def __init__(self, model: PackedModel) -> None:
        self.model = model
        self._caches: Caches = {}
        self._num_slots = self._num_blocks = 0

    def reserve(self, num_slots: int, num_blocks: int) -> None:
        """Makes the caches at least this large, keeping what they hold."""
        if num_slots <= self._num_slots and num_blocks <= self._num_blocks:
            return
        num_slots, num_blocks = max(num_slots, self._num_slots), max(num_blocks, self._num_blocks)
        try:
            larger = self.model.decoder.new_caches(num_slots, BLOCK_SIZE, num_blocks)
        except (MemoryError, RuntimeError) as error:
            raise MemoryError(
                f"a cache of {num_blocks * BLOCK_SIZE:,} tokens does not fit in memory: "
                "set a smaller num_cache_tokens or max_num_seqs"
            ) from error
        for layer, old in self._caches.items():
            larger[layer] = _moved(old[0], larger[layer][0]), _moved(old[1], larger[layer][1])
        self._caches, self._num_slots, self._num_blocks = larger, num_slots, num_blocks

    def run(self, chunks: Sequence[Chunk]) -> list[Outcome]:
        batch = Batch(chunks, self._caches)
        hidden = self.model.hidden_states(batch.ids, batch.step)
        outcomes = [
            Outcome(prompt_logprobs=self._score_prompt(chunk, hidden, start))
            for chunk, start in zip(chunks, batch.starts, strict=False)
        ]
        rows = [
            (outcome, Draw(chunk.sequence, chunk.drafts[:count]))
            for chunk, outcome in zip(chunks, outcomes, strict=True)
            for count in range(chunk.num_draws)
        ]
        if rows:
            counts = [chunk.num_draws for chunk in chunks]
            self._draw(self.model.logits(batch.rows_to_draw_from(hidden, counts)), rows)
        return outcomes

    def guess(self, chunks: Sequence[Chunk], draws: Sequence[Draw | None]) -> list[int]:
        """As a draft model: reads the chunks, and draws after those that have a draw."""
        batch = Batch(chunks, self._caches)
        hidden = self.model.hidden_states(batch.ids, batch.step)
        if not any(draws):
            return []
        last = batch.rows_to_draw_from(hidden, [draw is not None for draw in draws])
        return draw_tokens(self.model, self.model.logits(last), list(filter(None, draws)))

    def _draw(self, logits: Tensor, rows: Sequence[tuple[Outcome, Draw]]) -> None:
        tokens = draw_tokens(self.model, logits, [draw for _, draw in rows])
        counts = {}
        for row, ((outcome, draw), token) in enumerate(zip(rows, tokens, strict=True)):
            outcome.tokens.append(token)
            if (count := draw.sequence.params.logprobs) is not None:
                counts[row] = count
        if counts:
            asked = logits.index_select(vector(list(counts), "int64"))
            scores = score_tokens(
                self.model, asked, [tokens[r] for r in counts], [*counts.values()]
            )
            for row, score in zip(counts, scores, strict=True):
                rows[row][0].logprobs.append(score)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, first_row: int) -> list[TokenLogprobs]:
        """The logits at each position score the next token."""
        request, scores = chunk.sequence.request, []
        end, shift = min(request.unscored.stop, chunk.end), first_row - chunk.start
        for start in range(request.unscored.start, end, _SCORED_AT_ONCE):
            stop = min(start + _SCORED_AT_ONCE, end)
            logits = self.model.logits(hidden[start + shift : stop + shift])
            counts = [request.params.prompt_logprobs or 0] * (stop - start)
            scores += score_tokens(
                self.model, logits, request.prompt_ids[start + 1 : stop + 1], counts
            )
        return scores


def _moved(old: Tensor, new: Tensor) -> Tensor:
    if new.shape == old.shape:
        return old
    new._slice(0, old.shape[0]).copy_(old, False)  # assigning to a slice takes ten times as long
    return new
