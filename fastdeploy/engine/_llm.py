"""The entry point for generation."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .._binding.paddle_device import on_device
from .._checks import check_int
from ..models.pretrained import blueprint_of, load_model
from ._outputs import RequestOutput, StreamOutput
from ._prompts import Params, PromptReader, Prompts
from ._request import Request
from ._scheduler import Scheduler

if TYPE_CHECKING:
    from ..models._checkpoint import Checkpoint

_MOST_DRAFT_TOKENS = 32


class LLM:
    """A checkpoint, ready to continue prompts on Paddle's current device.

    It keeps nothing between calls. So it still works after Ctrl-C or an error, threads may share
    it, and the first three options below, which are attributes, may be changed at any time.

    Args:
        model: A folder or a hub name, as for `fastdeploy.models.load_pretrained`.
        max_num_seqs: The most prompts that run at once.
        max_num_batched_tokens: The most tokens in a step, drafts apart. Longer prompts go in parts.
        num_draft_tokens: If positive, guess this many tokens ahead from repeats in each request's
            own text, and check them in the same step. Not for models with Mamba layers.
        dtype: As for `load_pretrained`.

    Attributes:
        model: The `GPTModel` or `MambaModel`.
        tokenizer: A `tokenizers.Tokenizer`, or None if the checkpoint has no tokenizer.json.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        max_num_seqs: int = 8,
        max_num_batched_tokens: int = 512,
        num_draft_tokens: int = 0,
        dtype: str = "auto",
    ) -> None:
        # Imported here, so that a missing extra is reported only to those who need it.
        from ..models._checkpoint import Checkpoint

        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self.num_draft_tokens = num_draft_tokens
        self._check_limits()
        checkpoint = Checkpoint(model)
        self._reader = prompt_reader(checkpoint)
        self.tokenizer = self._reader.tokenizer
        self.model = load_model(checkpoint, dtype)
        self._check_speculation()

    def generate(self, prompts: Prompts, sampling_params: Params = None) -> list[RequestOutput]:
        """Continues each prompt, and returns the results in the prompts' order.

        Args:
            prompts: One or several, each raw text or a list of ids. No chat template is applied.
            sampling_params: One for all the prompts, or one for each.

        Raises:
            ValueError: Before any work, naming a prompt that is empty or too long for the model.
        """
        finished = {n.index: n.result for n in self.stream(prompts, sampling_params) if n.result}
        return [finished[index] for index in range(len(finished))]

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> Iterator[StreamOutput]:
        """`generate`, giving each prompt's new text after each step. Drop the iterator to cancel.

        `on_progress(done, total)` is called after each step. It counts prompt tokens and
        `max_tokens`, and a request that stops early counts in full.
        """
        self._check_limits()
        self._check_speculation()
        requests = self._reader.requests(prompts, sampling_params)
        return self._run(self._scheduler(requests), on_progress) if requests else iter(())

    def _scheduler(self, requests: list[Request]) -> Scheduler:
        limits = self.max_num_seqs, self.max_num_batched_tokens, self.num_draft_tokens
        with on_device(self.model.device_name()):
            return Scheduler(self.model, requests, *limits)

    def _run(
        self, scheduler: Scheduler, on_progress: Callable[[int, int], object] | None
    ) -> Iterator[StreamOutput]:
        total, device = scheduler.work_left, self.model.device_name()
        while scheduler.work_left:
            with on_device(device):
                news = scheduler.step()
            if on_progress:
                on_progress(total - scheduler.work_left, total)
            yield from news

    def _check_limits(self) -> None:
        check_int("max_num_seqs", self.max_num_seqs, 1)
        check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_int("num_draft_tokens", self.num_draft_tokens, 0, _MOST_DRAFT_TOKENS)

    def _check_speculation(self) -> None:
        if self.num_draft_tokens and not self.model.can_rewind:
            raise ValueError(
                "num_draft_tokens needs a model without Mamba layers, "
                "whose state cannot take back a rejected token"
            )


def prompt_reader(checkpoint: Checkpoint) -> PromptReader:
    return PromptReader(
        max_model_len=blueprint_of(checkpoint).max_sequence_length,
        vocab_size=checkpoint.config["vocab_size"],
        tokenizer=checkpoint.tokenizer(),
        eos_token_ids=checkpoint.eos_token_ids(),
    )
