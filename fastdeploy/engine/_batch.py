"""One step of generation on the device. This is the file to read to see the ops in use:

pack -> embed -> layers -> rebuild_padding -> head -> sample -> update_inputs
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import paddle

from .._binding import Tensor
from ..models._language_model import LanguageModel
from ..models.step import Caches, Step
from ..ops import gpu as ops
from ._outputs import TokenLogprobs
from ._request import Request
from ._sampler import draw, is_penalised, sampling_options
from ._upload import padded, vector

# A batch has room for this much more history, and is then built anew.
_MOST_STEPS = 256


class Drawn(NamedTuple):
    tokens: list[int]
    logprobs: TokenLogprobs | None = None


class Batch:
    """A row for each request in a plan, which says how many tokens each feeds to the model.

    The ops carry these tensors from step to step, so while the same requests keep decoding nothing
    is uploaded. No row is ever idle: a request keeps its cache slot, not its row.
    """

    def __init__(
        self, model: LanguageModel, caches: Caches, plan: Mapping[Request, int], spare: int = 0
    ) -> None:
        self.model, self.caches = model, caches
        self.requests = requests = list(plan)
        self.num_tokens = sum(plan.values())

        self.input_ids = padded([_next_inputs(*entry) for entry in plan.items()], spare=spare)
        self.width = self.input_ids.shape[1]
        self.this_time = vector(list(plan.values()), "int32")
        self.encoder = vector([plan[r] if r.unread_prompt else 0 for r in requests], "int32")
        self.decoder = vector([r.num_cached for r in requests], "int32")
        self.padding = self._padding(self.this_time)
        self.slots = vector([r.slot for r in requests], "int32")
        self.step_idx = vector([len(r.output_ids) for r in requests], "int64")
        # Stop strings need the text, so the host decides who has stopped, and drops their rows.
        self.none_stopped = vector([False] * len(requests), "bool")
        self.num_rows, self.is_running = vector([len(requests)], "int64"), vector([True], "bool")

        self.options = sampling_options(requests, model.vocab_size)
        # A draw takes the position of the last token that its row has fed to the model.
        self.options["position"] = vector([r.num_cached + plan[r] - 1 for r in requests], "int32")
        if any(map(is_penalised, requests)):
            self.options["prompt_ids"], self.options["output_ids"] = self._history(_MOST_STEPS)
        # The options ban stop ids until min_tokens, and are out of date from then on.
        self._steps_left = min(
            min(r.tokens_until_it_may_stop or _MOST_STEPS, _MOST_STEPS) for r in requests
        )
        if any(count < r.unread_prompt for r, count in plan.items()):
            self._steps_left = 1  # update_inputs takes every prefill to be complete

    def can_run(self, plan: Mapping[Request, int]) -> bool:
        return self._steps_left > 0 and self.requests == list(plan)

    def step(self) -> list[Drawn]:
        lengths = self.this_time, self.encoder, self.decoder
        if (history := self.options.get("output_ids")) is not None:
            ops.set_value_by_flags_and_idx(
                history, self.input_ids, *lengths, self.step_idx, self.none_stopped
            )
            self.step_idx.scale_(1, 1)
        ids, rows, cu_seqlens, _ = ops.get_padding_offset(
            self.input_ids, *self.padding, self.this_time, num_tokens=self.num_tokens
        )
        hidden = self._run_layers(ids, rows, cu_seqlens)
        last = ops.rebuild_padding(
            hidden, cu_seqlens, self.this_time, self.decoder, self.encoder, None, self.width
        )
        tokens, logprobs = draw(self.model.logits(last), self.requests, self.options)

        ops.update_inputs(
            self.none_stopped,
            self.is_running,
            *lengths,
            self.input_ids,
            self.num_rows,
            tokens,
            self.none_stopped,
        )
        self.options["position"] = self.decoder
        if self.num_tokens > len(self.requests):  # from now on each row feeds one token
            self.num_tokens, self.padding = len(self.requests), self._padding(self.this_time)
        self._steps_left -= 1
        drawn = zip(tokens.numpy().tolist(), logprobs, strict=True)
        return [Drawn([token], details) for token, details in drawn]

    def _padding(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The running sum of the padding after rows of these lengths, and their total."""
        return paddle.cumsum(self.width - lengths, dtype="int32"), lengths.sum()

    def _run_layers(self, ids: Tensor, rows: Tensor, cu_seqlens: Tensor) -> Tensor:
        positions = self.decoder
        if self.num_tokens > len(self.requests):
            shifts = (self.decoder - cu_seqlens[:-1]).gather(rows)
            positions = paddle.arange(self.num_tokens, dtype="int32") + shifts
        step = Step(positions, cu_seqlens, self.slots, self.decoder, self.caches)
        return self.model.hidden_states(ids, step)

    def _history(self, spare: int) -> tuple[Tensor, Tensor]:
        """The prompts and the outputs. The ops count generated tokens from column 1."""
        return (
            padded([r.prompt_ids for r in self.requests]),
            padded([[-1, *r.output_ids] for r in self.requests], spare=spare),
        )


def _next_inputs(request: Request, count: int) -> list[int]:
    if request.unread_prompt:
        return request.prompt_ids[request.num_cached : request.num_cached + count]
    return request.output_ids[-1:]
