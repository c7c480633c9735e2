"""The entry point for generation."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from .._checks import check_int
from ..devices import Device, find_device, first_agreement
from ..network import Model
from ._call import Call, OnError, OnProgress, Params, Prompts, as_list
from ._engine import Engine
from ._limits import Limits
from ._loop import Loop
from ._outputs import RequestOutput, StreamOutput
from ._weights import Weights
from .prompts import Conversation, PromptReader

if TYPE_CHECKING:
    from ..checkpoints import Checkpoint

_DRAFTS_FROM_A_MODEL = 3
_FOR_CHECKPOINTS = "paddle", None, "auto", None, None, 1  # their defaults
# For making a shared loop. By process, since a child would wait for ever for its parent's.
_locks: dict[int, threading.RLock] = {}


class LLM:
    """A model, ready to continue prompts.

    Calls from several threads share steps and a cache. Ctrl-C, an error or a dropped iterator ends
    only the call that it reaches. The options from `max_num_seqs` to `enforce_eager` are
    attributes, and a change to one holds from the next call.

    Args:
        model: A checkpoint's folder or its name on the hub, or a `GPTModel` or `MambaModel`.
        tokenizer: A folder or a hub name to take the tokenizer, the chat template and the end
            tokens from. By default it is the checkpoint.
        use_generation_config: Fill what a request leaves unset from the generation_config.json that
            is beside the tokenizer.
        framework: "paddle", "torch" or "numpy". Only that one is imported.
        device: "cpu", "cuda" or "cuda:N". By default it is the framework's current one.
        max_num_seqs: The most completions that run at once.
        max_num_batched_tokens: The most tokens in a step, drafts apart. Longer prompts go in parts.
        num_draft_tokens: If positive, guess this many tokens ahead, and check them in one step. The
            default is 0, or 3 with `draft_model`. Not for models with recurrent layers.
        num_cache_tokens: The most tokens whose keys and values are held. By default the CPU's cache
            grows to what the running requests need.
        enable_prefix_caching: Let a request reuse what an earlier one computed for the same start.
        gpu_memory_utilization: The part of a GPU's free memory that the cache takes by default.
        batch_invariant: On a GPU, use our matrix product for any number of rows, so that the batch
            changes no bit of a request. Long prompts are slower. The CPU always does this.
        enforce_eager: Use no CUDA graphs.
        draft_model: A smaller checkpoint with the same vocabulary, to make the guesses. Without
            one they come from repeats in each request's own text.
        dtype: As for `fastdeploy.models.load_pretrained`.
        quantization: "wint8" or "wint4", to round the checkpoint's matrices to 8 or 4 bits as they
            are loaded. A checkpoint that is already quantized needs no option.
        revision: A branch, tag or commit of a model on the hub.
        tensor_parallel_size: Split the model over this many processes of
            `paddle.distributed.launch`, each of which makes the same calls.

    Attributes:
        tokenizer: A `tokenizers.Tokenizer`, or None if there is no tokenizer.json.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Checkpoint | Model,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        use_generation_config: bool = True,
        framework: str = "paddle",
        device: str | Device | None = None,
        max_num_seqs: int = 8,
        max_num_batched_tokens: int = 512,
        num_draft_tokens: int | None = None,
        num_cache_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        gpu_memory_utilization: float = 0.9,
        batch_invariant: bool = False,
        enforce_eager: bool = False,
        draft_model: str | os.PathLike[str] | None = None,
        dtype: str = "auto",
        quantization: str | None = None,
        revision: str | None = None,
        tensor_parallel_size: int = 1,
    ) -> None:
        if num_draft_tokens is None:
            num_draft_tokens = 0 if draft_model is None else _DRAFTS_FROM_A_MODEL
        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self.num_draft_tokens = num_draft_tokens
        self.num_cache_tokens = num_cache_tokens
        self.enable_prefix_caching = enable_prefix_caching
        self.gpu_memory_utilization = gpu_memory_utilization
        self.batch_invariant = batch_invariant
        self.enforce_eager = enforce_eager
        self._limits()
        check_int("tensor_parallel_size", tensor_parallel_size, 1)
        if framework != "paddle" and tensor_parallel_size > 1:
            raise ValueError(
                f"tensor_parallel_size needs the framework 'paddle', got {framework!r}"
            )

        self._framework, self._checkpoint = framework, None
        self._shared: tuple[object, Loop] | None = None
        text = (
            None
            if tokenizer is None
            else _checkpoints().Checkpoint(tokenizer, needs="tokenizer.json")
        )
        if isinstance(model, Model):
            given = framework, device, dtype, quantization, revision, tensor_parallel_size
            if given != _FOR_CHECKPOINTS:
                raise ValueError(
                    "framework, device, dtype, quantization, revision and tensor_parallel_size say "
                    "how to load a checkpoint, and this model has its own"
                )
            place, dtype = model.device, model.dtype
        else:
            place = find_device(framework, device)
            self._checkpoint = checkpoint = _checkpoint_of(model, revision)
            text = text or checkpoint
            # Its faults show before the weights are fetched.
            PromptReader(_checkpoints().spec_of(checkpoint), text, use_generation_config)
        self._draft_model = None if draft_model is None else _load_draft(draft_model, place, dtype)
        if not isinstance(model, Model):
            model = _load(checkpoint, place, dtype, tensor_parallel_size, quantization)
        self._use(model, text, use_generation_config)
        self.tokenizer = self._reader.tokenizer

    @property
    def reader(self) -> PromptReader:
        """For the project's server, which checks a request before any engine sees it."""
        return self._reader

    @property
    def model(self) -> Any:
        """The `GPTModel` or `MambaModel`. A change to it counts from the next call.

        It is built when it is asked for. For as long as it is held, it is a second copy of the
        weights, which each call reads once to see whether it has changed.
        """
        if self._framework != "paddle":
            raise AttributeError(
                f"model is a Paddle layer, but the framework is {self._framework!r}"
            )
        return self._weights.layers()

    @model.setter
    def model(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a GPTModel or a MambaModel, got {type(model).__name__}")
        self._use(model, self._reader.checkpoint, self._reader.uses_generation_config)
        self._framework = "paddle"

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, on_error: OnError = "raise"
    ) -> list[RequestOutput]:
        """Continues each prompt, and returns the results in the prompts' order.

        Args:
            prompts: One or several, each raw text or a list of ids. No chat template is applied.
            sampling_params: One for all the prompts, or one for each.
            on_error: With "return", a prompt that would raise either error below gets a result
                whose `finish_reason` is "error", and the others go on.

        Raises:
            ValueError: Before any work, naming a prompt that is empty or too long for the model.
            RequestError: If a prompt's logits hold a NaN, or its options ban every token.
        """
        return self._call(as_list(prompts), sampling_params, on_error).results()

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        on_progress: OnProgress = None,
        on_error: OnError = "raise",
    ) -> Iterator[StreamOutput]:
        """`generate`, giving each prompt's new text after each step. Drop the iterator to cancel.

        `on_progress(done, total)` is called after each step. It counts prompt tokens and
        `max_tokens`, and a request that stops early counts in full.
        """
        return self._call(as_list(prompts), sampling_params, on_error).run(on_progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of several. See `chat_prompt` and `generate`."""
        is_several = isinstance(messages, list | tuple) and all(
            isinstance(each, list | tuple) for each in messages
        )
        conversations: Any = messages if is_several and messages else [messages]
        encode = partial(
            self._reader.encode_chat, template=chat_template, kwargs=chat_template_kwargs
        )
        return self._call(conversations, sampling_params, on_error, encode).results()

    def chat_prompt(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that `chat` would continue, to give to `stream` or to an engine.

        A special token in a message stays text. By default the reply runs to its end.

        Args:
            messages: Dicts with a "role" and a "content".
            chat_template: A Jinja template, in place of the checkpoint's.
            chat_template_kwargs: More variables for it, such as `tools`.
        """
        return self._reader.encode_chat(messages, "messages", chat_template, chat_template_kwargs)

    def engine(self) -> Engine:
        """A new queue and cache for this model, with the present options."""
        return Engine(self._new_loop())

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model as it is now, and its tokenizer, for `LLM` and transformers to load.

        A quantized model is written in the format of compressed-tensors.

        Raises:
            ValueError: If no kind of checkpoint can hold this model. Nothing is written then.
        """
        self._weights.expect_changes()
        if not (model := self._weights.current()).is_fixed:
            raise ValueError("a checkpoint cannot hold hooks, or layers that are not ours")
        _checkpoints().save(model, folder, self._checkpoint, self._reader.checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shared": None}  # a copy gets a queue and a cache of its own

    def _call(
        self, prompts: Sequence[Any], params: Params, on_error: OnError, encode: Any = None
    ) -> Call:
        self._weights.expect_changes()
        return Call(self._shared_loop(), prompts, params, on_error, encode)

    def _use(self, model: Model, text: Checkpoint | None, use_generation_config: bool) -> None:
        if not (model.spec.pre_process and model.spec.post_process):
            raise ValueError("LLM needs a whole model, with pre_process and post_process")
        self._check_drafts(model)
        self._reader, self._weights = (
            PromptReader(model, text, use_generation_config),
            Weights(model),
        )

    def _check_drafts(self, model: Model) -> None:
        if self.num_draft_tokens and not model.can_rewind:
            raise ValueError(
                "num_draft_tokens needs a model without Mamba layers or Gated DeltaNets, "
                "whose state cannot take back a rejected token"
            )
        if self._draft_model and self._draft_model.vocab_size != model.vocab_size:
            raise ValueError(
                f"draft_model must have the model's vocabulary of {model.vocab_size} "
                f"tokens, got {self._draft_model.vocab_size}"
            )

    def _limits(self) -> Limits:
        return Limits(**{option.name: getattr(self, option.name) for option in fields(Limits)})

    def _new_loop(self) -> Loop:
        limits = self._limits()
        self._check_drafts(self._weights.current())
        return Loop(self._weights, self._draft_model, self._reader, limits)

    def _shared_loop(self) -> Loop:
        """Calls that are under way finish on the old one. A child leaves its parent's calls."""
        needs = self._limits(), self._weights, os.getpid()
        if (shared := self._shared) and shared[0] == needs:
            return shared[1]
        del shared
        with _locks.setdefault(os.getpid(), threading.RLock()):
            if self._shared is None or self._shared[0] != needs:
                self._shared = None  # its cache may hold most of a GPU
                self._shared = needs, self._new_loop()
            return self._shared[1]


def _checkpoints() -> Any:
    """Imported late, so that a missing extra is reported only to those who need it."""
    from .. import checkpoints

    return checkpoints


def _checkpoint_of(name: Any, revision: str | None = None) -> Checkpoint:
    kind = _checkpoints().Checkpoint
    return name if isinstance(name, kind) else kind(name, revision)


def _load(
    source: Checkpoint, device: Device, dtype: str, ranks: int = 1, quantization: str | None = None
) -> Model:
    open_model = _checkpoints().open_model
    with (
        first_agreement("LLM", ranks) as agreement,
        open_model(source, device, dtype, ranks, agreement, quantization) as (model, read),
    ):
        model.load(device, read)
    return model


def _load_draft(name: str | os.PathLike[str], device: Device, dtype: str) -> Model:
    draft = _load(_checkpoint_of(name), device, dtype)
    if not draft.can_rewind:
        raise ValueError(
            "draft_model must have no Mamba layers or Gated DeltaNets, "
            "which cannot take back a token"
        )
    return draft
