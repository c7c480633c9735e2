"""The entry point for generation."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from .._checks import check_int
from ..models.packed import PackedModel
from ..models.pretrained import load_model, load_pretrained
from ._call import Call, OnProgress, Params, Prompts
from ._engine import Engine
from ._loop import Loop
from ._outputs import RequestOutput, StreamOutput
from ._scheduler import Limits
from .prompts import Conversation, PromptReader

_DRAFTS_FROM_A_MODEL = 3


class LLM:
    """A checkpoint, ready to continue prompts on Paddle's current device.

    Calls from several threads share steps and a cache. Ctrl-C, an error or a dropped iterator ends
    only the call that it reaches. The options from `max_num_seqs` to `enable_prefix_caching` are
    attributes, and a change to one holds from the next call.

    Args:
        model: A folder or a hub name, as for `fastdeploy.models.load_pretrained`.
        max_num_seqs: The most completions that run at once.
        max_num_batched_tokens: The most tokens in a step, drafts apart. Longer prompts go in parts.
        num_draft_tokens: If positive, guess this many tokens ahead, and check them in one step. The
            default is 0, or 3 with `draft_model`. Not for models with Mamba layers.
        num_cache_tokens: The most tokens whose keys and values are held. By default the cache grows
            to what the running requests need.
        enable_prefix_caching: Let a request reuse what an earlier one computed for the same start.
        draft_model: A smaller checkpoint with the same vocabulary, to make the guesses. Without
            one they come from repeats in each request's own text.
        dtype: As for `load_pretrained`.
        revision: A branch, tag or commit of a model on the hub.
        tensor_parallel_size: Split the model over this many processes of
            `paddle.distributed.launch`, each of which makes the same calls.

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
        num_draft_tokens: int | None = None,
        num_cache_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        draft_model: str | os.PathLike[str] | None = None,
        dtype: str = "auto",
        revision: str | None = None,
        tensor_parallel_size: int = 1,
    ) -> None:
        # Imported here, so that a missing extra is reported only to those who need it.
        from ..models.checkpoint import Checkpoint

        if num_draft_tokens is None:
            num_draft_tokens = 0 if draft_model is None else _DRAFTS_FROM_A_MODEL
        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self.num_draft_tokens = num_draft_tokens
        self.num_cache_tokens = num_cache_tokens
        self.enable_prefix_caching = enable_prefix_caching
        self._limits()
        check_int("tensor_parallel_size", tensor_parallel_size, 1)

        checkpoint = Checkpoint(model, revision)
        self._reader = PromptReader.of(checkpoint)
        self.tokenizer = self._reader.tokenizer
        self._draft_model = None if draft_model is None else self._load_draft(draft_model, dtype)
        self.model = load_model(checkpoint, dtype, tensor_parallel_size)
        self._shared: tuple[object, Loop] | None = None
        self._shared_loop()

    def generate(self, prompts: Prompts, sampling_params: Params = None) -> list[RequestOutput]:
        """Continues each prompt, and returns the results in the prompts' order.

        Args:
            prompts: One or several, each raw text or a list of ids. No chat template is applied.
            sampling_params: One for all the prompts, or one for each.

        Raises:
            ValueError: Before any work, naming a prompt that is empty or too long for the model.
            RequestError: If a prompt's logits hold a NaN, or its options ban every token.
        """
        finished = {n.index: n.result for n in self.stream(prompts, sampling_params) if n.result}
        return [finished[index] for index in range(len(finished))]

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, *, on_progress: OnProgress = None
    ) -> Iterator[StreamOutput]:
        """`generate`, giving each prompt's new text after each step. Drop the iterator to cancel.

        `on_progress(done, total)` is called after each step. It counts prompt tokens and
        `max_tokens`, and a request that stops early counts in full.
        """
        return Call(self._shared_loop(), prompts, sampling_params).run(on_progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of several. The other arguments are `chat_prompt`'s."""
        is_several = isinstance(messages, list | tuple) and all(
            isinstance(each, list | tuple) for each in messages
        )
        conversations: Any = messages if is_several and messages else [messages]
        prompts = [
            self._reader.encode_chat(each, f"prompts[{i}]", chat_template, chat_template_kwargs)
            for i, each in enumerate(conversations)
        ]
        return self.generate(prompts, sampling_params)

    def chat_prompt(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that `chat` would continue, to give to `stream` or to an engine.

        Args:
            messages: Dicts with a "role" and a "content".
            chat_template: A Jinja template, in place of the checkpoint's.
            chat_template_kwargs: More variables for it, such as `tools`.
        """
        return self._reader.encode_chat(messages, "messages", chat_template, chat_template_kwargs)

    def engine(self) -> Engine:
        """A new queue and cache for this model, with the present options."""
        return Engine(self._new_loop())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shared": None}  # a copy gets a queue and a cache of its own

    def _limits(self) -> Limits:
        return Limits(**{option.name: getattr(self, option.name) for option in fields(Limits)})

    def _new_loop(self) -> Loop:
        return Loop(self.model, self._draft_model, self._reader, self._limits())

    def _shared_loop(self) -> Loop:
        """A loop suits one shape of cache. Calls that are under way finish on the old one."""
        decoder = self.model.decoder
        layout = self.model.device_name(), decoder.any_weight().dtype, len(decoder.layers)
        needs, shared = (self._limits(), self.model, layout), self._shared
        if shared is None or shared[0] != needs:
            shared = self._shared = needs, self._new_loop()
        return shared[1]

    def _load_draft(self, name: str | os.PathLike[str], dtype: str) -> PackedModel:
        draft = load_pretrained(name, dtype=dtype)
        if not draft.can_rewind:
            raise ValueError(
                "draft_model must have no Mamba layers, which cannot take back a token"
            )
        if draft.vocab_size != self._reader.vocab_size:
            raise ValueError(
                f"draft_model must have the model's vocabulary of {self._reader.vocab_size} "
                f"tokens, got {draft.vocab_size}"
            )
        return draft
