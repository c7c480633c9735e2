"""One step on the device. This is the file to read to see the ops in use:

pack -> embed -> layers -> rebuild_padding -> head -> sample
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from .._binding import Tensor
from .._binding.program import record
from ..network import MOST_OWN_ROWS, Caches, Model, Step
from ..ops.gpu import embedding_gather, rebuild_padding
from ._batch import pack, rounded
from ._blocks import blocks_for
from ._limits import Limits
from ._outputs import TokenLogprobs
from ._sampler import Draw, common_top_k, draw_tokens, options_of, score_tokens
from ._scheduler import Chunk
from ._staging import Staging

# The logits of a whole prompt could be larger than the model.
_SCORED_AT_ONCE = 64
# A graph's block tables hold at least this many tokens. A longer sequence takes a wider graph.
_TOKENS_IN_A_TABLE = 4096
_MOST_GRAPHS = 32


class _Variant(NamedTuple):
    """What a step's calls depend on, beside the names of its inputs."""

    top_k: int | None
    needs_every_row: bool


def _forward(
    model: Model, caches: Caches, variant: _Variant, ids: Tensor, **given: Tensor
) -> tuple[Tensor, ...]:
    """The hidden states, and if any token is drawn, the logits and the tokens."""
    names = "positions", "cu_seqlens", "slots", "past_lens", "block_tables"
    step = Step(model.device, caches, *map(given.pop, names))
    step.rotary_rows = given.pop("rotary_rows", None)
    if "lengths" in given:
        lengths, *rest = map(given.pop, ["lengths", "prefills", "row_owners", "first_rows"])

        def keep(x: Tensor) -> Tensor:
            return rebuild_padding(x, step.cu_seqlens, lengths, step.past_lens, *rest, None, False)  # type: ignore[call-arg]

        if variant.needs_every_row:
            rows = keep(hidden := model.hidden_states(ids, step))
        else:
            rows = hidden = model.hidden_states(ids, step, keep)
    else:
        rows = hidden = model.hidden_states(ids, step)
    if not given:
        return (hidden,)
    logits = model.logits(rows)
    return hidden, logits, draw_tokens(model, logits, variant.top_k, **given)


@dataclass(slots=True)
class Outcome:
    """What a step gave for one chunk."""

    tokens: list[int]  # one for each of its draws
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # of those, if asked for
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)


class Runner:
    """Runs `_forward` in the fastest way that the step allows. It changes no sequence.

    That is as a CUDA graph, or else as a recorded program. Python makes the calls itself only where
    some are not ours: collectives, a GPU's large products, and layers of the user's.
    """

    def __init__(self, model: Model, caches: Caches, limits: Limits) -> None:
        self.model, self.caches, self._device = model, caches, model.device
        self._forward = functools.partial(_forward, model, caches)
        self._staging = Staging(self._device)
        self._can_record = model.is_fixed and model.ranks.size == 1
        if limits.batch_invariant and self._device.is_gpu and not self._can_record:
            raise ValueError(
                "on a GPU, batch_invariant needs one process, and a model with no hooks and no "
                "layers of your own, since the sums of NCCL and of Paddle depend on the batch"
            )
        self._limits_own_rows = self._device.is_gpu and not limits.batch_invariant
        checks_contents = os.environ.get("FASTDEPLOY_CHECK_INPUTS") == "1"  # which needs syncs
        self._can_capture = (
            self._can_record
            and self._device.is_gpu
            and not (limits.enforce_eager or checks_contents)
        )
        self._table_width = rounded(blocks_for(min(model.max_sequence_length, _TOKENS_IN_A_TABLE)))
        self._has_top_k_kernel = self._device.is_gpu and model.ranks.size == 1
        self._programs: dict[tuple[Any, ...], Any] = {}  # by variant, and their inputs' names
        self._graphs: dict[Any, tuple[Any, ...]] = {}  # the least recently used first

    def run(self, chunks: Sequence[Chunk]) -> list[Outcome]:
        counts = [chunk.num_draws for chunk in chunks]
        draws = [
            Draw(chunk.sequence, chunk.drafts[:place])
            for chunk, count in zip(chunks, counts, strict=True)
            for place in range(count)
        ]
        tensors, tokens = self._step(chunks, counts, draws)
        ends = accumulate(counts)
        outcomes = [Outcome(tokens[end - n : end]) for n, end in zip(counts, ends, strict=True)]
        if any(chunk.sequence.request.wants_scores for chunk in chunks):
            self._score_prompts(chunks, outcomes, tensors[0])
            self._score_draws(chunks, outcomes, *tensors[1:2])
        return outcomes

    def guess(self, chunks: Sequence[Chunk], draws: Sequence[Draw | None]) -> list[int]:
        """As a draft model: reads the chunks, and draws after those that have a draw."""
        counts = [int(draw is not None) for draw in draws]
        return self._step(chunks, counts, list(filter(None, draws)))[1]

    def _step(
        self, chunks: Sequence[Chunk], counts: Sequence[int], draws: Sequence[Draw]
    ) -> tuple[Sequence[Tensor], list[int]]:
        uses_only_our_ops = self._can_record and not (
            self._limits_own_rows and sum(map(len, chunks)) > MOST_OWN_ROWS
        )
        uses_graph = (
            self._can_capture
            and uses_only_our_ops
            and all(chunk.start >= chunk.sequence.prompt_len for chunk in chunks)
        )
        width = self._table_width if uses_graph else None
        fields = pack(chunks, counts, width, self.model.spec.short_context)
        if draws:
            height = rounded(len(draws)) if uses_graph else len(draws)
            fields = options_of(draws, height, self.model.vocab_size) | fields
        inputs = self._staging.send(fields)
        variant = _Variant(
            top_k=common_top_k(draws) if draws and self._has_top_k_kernel else None,
            # To score a prompt, or for the user's layers and hooks.
            needs_every_row=not self.model.is_fixed
            or any(chunk.sequence.request.unscored for chunk in chunks),
        )
        if uses_graph:
            tensors = self._replay(inputs, variant)
        elif uses_only_our_ops:
            tensors = self._device.runtime.run(self._program(inputs, variant), (*inputs.values(),))
        else:
            tensors = self._forward(variant, **inputs)
        return tensors, self._staging.fetch(tensors[2] if draws else None, len(draws))

    def _program(self, inputs: dict[str, Tensor], variant: _Variant) -> Any:
        if (key := (variant, *inputs)) not in self._programs:
            forward = functools.partial(self._forward, variant)
            self._programs[key] = record(self._device.runtime, forward, [*inputs])
        return self._programs[key]

    def _replay(self, inputs: dict[str, Tensor], variant: _Variant) -> Sequence[Tensor]:
        """The first step of a shape runs op by op, and leaves its memory to the graph."""
        if known := self._graphs.pop(key := (id(inputs), variant), None):
            graph, results, _ = known
            graph.replay()
        else:
            graph = self._device.runtime.prepare(
                self._program(inputs, variant), (*inputs.values(),)
            )
            results = graph.run()
            graph.capture()
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph, results, inputs  # which keeps that id in use
        return results

    def _score_draws(
        self, chunks: Sequence[Chunk], outcomes: list[Outcome], logits: Tensor = None
    ) -> None:
        rows = [
            (outcome, token, chunk.sequence.params.logprobs)
            for chunk, outcome in zip(chunks, outcomes, strict=True)
            for token in outcome.tokens
        ]
        if asked := [row for row, (*_, count) in enumerate(rows) if count is not None]:
            owners, tokens, counts = zip(*(rows[row] for row in asked), strict=True)
            scores = score_tokens(self.model, self._rows_of(logits, asked), tokens, counts)
            for outcome, score in zip(owners, scores, strict=True):
                outcome.logprobs.append(score)

    def _score_prompts(
        self, chunks: Sequence[Chunk], outcomes: list[Outcome], hidden: Tensor
    ) -> None:
        """The logits at each position score the next token."""
        first_rows = accumulate(map(len, chunks), initial=0)
        for chunk, outcome, first_row in zip(chunks, outcomes, first_rows, strict=False):
            request, shift = chunk.sequence.request, first_row - chunk.start
            end = min(request.unscored.stop, chunk.end)
            for start in range(request.unscored.start, end, _SCORED_AT_ONCE):
                stop = min(start + _SCORED_AT_ONCE, end)
                logits = self.model.logits(
                    self._rows_of(hidden, range(start + shift, stop + shift))
                )
                counts = [request.params.prompt_logprobs or 0] * (stop - start)
                outcome.prompt_logprobs += score_tokens(
                    self.model, logits, request.prompt_ids[start + 1 : stop + 1], counts
                )

    def _rows_of(self, matrix: Tensor, rows: Sequence[int]) -> Tensor:
        return embedding_gather(self._device.upload(np.array(rows, np.int64)), matrix)
