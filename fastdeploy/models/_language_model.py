"""Megatron's interface to a model: rectangular batches, stages and state dicts."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import paddle

from .. import network
from .._binding import Tensor
from .._binding.paddle_device import require_gpu
from ..devices import Device
from ..devices.paddle import device_of, without_auto_cast
from ..distributed.agreement import describe
from ..distributed.shares import RECORD
from ..distributed.state_dicts import fitted
from ..network import Step
from ..ops.gpu import token_logprobs
from ._inference_params import InferenceParams
from ._layers import Layer, Values, first_values
from ._mask import hidden_keys, masked_attention

_NO_LABEL = -100

Model = TypeVar("Model", bound="LanguageModel")


class LanguageModel(Layer, network.Model):
    part, is_fixed = network.Model, False
    decoder: Any

    def __init__(self, description: network.Model, values: Values | None = None) -> None:
        """Without `values`, the weights are drawn."""
        paddle.nn.Layer.__init__(self)
        self.take_over(description, values or functools.partial(first_values, description.config))
        spec = description.spec
        self.pre_process, self.post_process = spec.pre_process, spec.post_process
        self.share_embeddings_and_output_weights = spec.share_embeddings_and_output_weights
        self.position_embedding_type = spec.position_embedding_type
        self.decoder.input_tensor = None

    @property
    def device(self) -> Device:  # type: ignore[override]
        return device_of(next(self.branches())[1].input_norm.weight)

    def hidden_states(self, ids: Tensor, step: Step, *keep: Any) -> Tensor:
        with paddle.no_grad(), without_auto_cast():
            return super().hidden_states(ids, step, *keep)

    def logits(self, hidden: Tensor) -> Tensor:
        with paddle.no_grad(), without_auto_cast():
            return super().logits(hidden)

    def check_dtype(self) -> None:
        if not self.device.is_gpu and self.dtype != "float32":
            raise TypeError(f"on the CPU a model must be float32, got {self.dtype}")

    def forward(
        self,
        input_ids: Tensor | None,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:
        """Runs b sequences of s tokens.

        Args:
            input_ids: [b, s]. Without `pre_process`, the tensor from `set_input_tensor` is read.
            position_ids: [b, s]. By default they count on from the cached tokens.
            attention_mask: bool, broadcast to [b, heads, s, cached + s]. True hides a key.
                Attention is causal besides, and a query with every key hidden ignores the mask.
            labels: [b, s], not shifted. A label of -100 has a loss of 0.
            inference_params: Caches to continue from and add to.

        Returns:
            Logits [b, s, vocab_size]; with `labels`, each token's loss [b, s]; without
            `post_process`, hidden states [s, b, hidden_size].
        """
        with paddle.no_grad(), without_auto_cast():
            output = self._run(input_ids, position_ids, attention_mask, labels, inference_params)
        if paddle.is_grad_enabled():
            # The kernels record no graph, so a backward pass would silently do nothing.
            output.stop_gradient = False
            output.register_hook(_refuse_gradient)
        return output

    def set_input_tensor(self, input_tensor: Tensor | Sequence[Tensor]) -> None:
        """Takes the previous stage's [s, b, hidden_size], alone or in a list of one."""
        if isinstance(input_tensor, list | tuple):
            if len(input_tensor) != 1:
                raise ValueError(f"input_tensor must hold one tensor, got {len(input_tensor)}")
            (input_tensor,) = input_tensor
        # Paddle's own __setattr__ would make it a buffer of the layer.
        object.__setattr__(self.decoder, "input_tensor", input_tensor)

    def state_dict_for_save_checkpoint(self, prefix: str = "") -> dict[str, Tensor]:
        """Each parameter once, by its name after `prefix`. `paddle.save` can write the result."""
        return {prefix + name: value for name, value in self.state_dict().items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Copies in tensors or NumPy arrays, or raises ValueError having changed nothing.

        Returns the missing keys and the unexpected ones. If `strict`, there must be neither. A
        model that is split over ranks takes its own part of a dense state dict.
        """
        own = self.state_dict()
        state_dict = fitted(own, state_dict)
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            raise ValueError(f"state_dict has missing keys {missing} and unexpected {unexpected}")
        values = {}
        for name in own.keys() - missing:
            if name.endswith(RECORD):
                continue
            value, shape = state_dict[name], list(own[name].shape)
            if list(getattr(value, "shape", ())) != shape:
                got = list(value.shape) if hasattr(value, "shape") else type(value).__name__
                raise ValueError(f"{name} must have shape {shape}, got {got}")
            is_tensor = isinstance(value, paddle.Tensor)
            values[name] = value if is_tensor else paddle.to_tensor(value, place="cpu")
        for name, value in values.items():
            own[name].set_value(value.astype(own[name].dtype))
        return missing, unexpected

    def cuda(self: Model, device: int | None = None) -> Model:
        """Moves the model to a GPU, by default the current one, and returns it."""
        require_gpu()
        self.to("gpu" if device is None else f"gpu:{device}")
        return self

    def _run(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        labels: Tensor | None,
        params: InferenceParams | None,
    ) -> Tensor:
        self.check_dtype()
        with self.ranks.agreement(type(self).__name__) as agreement:
            if self.embedding is None:
                stage_input = self._stage_input()
                batch, new = stage_input.shape[:2]
            else:
                _check_ids("input_ids", input_ids, None, self.vocab_size)
                batch, new = input_ids.shape
            if labels is not None:
                if not self.post_process:
                    raise ValueError("labels need a model with post_process")
                _check_ids("labels", labels, [batch, new], self.vocab_size, ignored=_NO_LABEL)
            step, mask = self._step(batch, new, position_ids, attention_mask, params)
            if self.ranks.size > 1:
                # Different inputs would be summed into results of nobody's, with no other sign.
                agreement.require_same(
                    input_ids=describe(input_ids if self.pre_process else None),
                    input_tensor=describe(None if self.pre_process else stage_input),
                    position_ids=describe(step.positions),
                    attention_mask=describe(mask),
                    sequence_len_offset=describe(step.past_lens),
                    batch_size_offset=params.batch_size_offset if params else 0,
                )
        if params is not None:
            params._advance(batch, new)

        if self.embedding is None:
            hidden = self.decoder(stage_input.reshape([batch * new, -1]).clone(), None, step)
        else:
            hidden = self.hidden_states(input_ids.flatten(), step)

        if not self.post_process:
            return hidden.reshape([batch, new, -1]).transpose([1, 0, 2]).contiguous()
        logits = self.ranks.join_columns(self.logits(hidden), self.vocab_size)
        if labels is None:
            return logits.reshape([batch, new, -1])
        return 0 - token_logprobs(logits, labels.flatten()).logprob.reshape([batch, new])

    def _stage_input(self) -> Tensor:
        """The previous stage's output, with the batch first."""
        given, width = self.decoder.input_tensor, self.config.hidden_size
        if not isinstance(given, paddle.Tensor):
            raise ValueError("without pre_process, give set_input_tensor a Paddle tensor first")
        if given.ndim != 3 or given.shape[2] != width or 0 in given.shape:
            raise ValueError(f"input_tensor must be [s, b, {width}], got {list(given.shape)}")
        return given.transpose([1, 0, 2])

    def _step(
        self,
        batch: int,
        new: int,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        params: InferenceParams | None,
    ) -> tuple[Step, Tensor | None]:
        """Describes a rectangular batch as packed tokens. Also returns the keys that are hidden."""
        params, device = params or InferenceParams(batch, new), self.device
        first, past = params.batch_size_offset, params.sequence_len_offset
        caches = params._caches_for(self, batch, new)
        if position_ids is None:
            position_ids = device.upload(np.tile(np.arange(past, past + new), (batch, 1)))
        _check_ids("position_ids", position_ids, [batch, new], self.spec.position_limit)
        hidden = hidden_keys(attention_mask, batch, self.config.num_attention_heads, new, past)
        step = Step(
            device,
            caches,
            position_ids.flatten(),
            cu_seqlens=device.upload(np.arange(batch + 1) * new, "int32"),
            slots=device.upload(np.arange(first, first + batch), "int32"),
            past_lens=device.upload(np.full(batch, past), "int32"),
            rotary_rows=_rotary_rows(position_ids, past, self.spec.short_context),
            attend_with_mask=None
            if hidden is None
            else functools.partial(masked_attention, hidden),
        )
        return step, hidden


def _rotary_rows(position_ids: Tensor, past: int, short_context: int | None) -> Tensor | None:
    """As in transformers, the highest position chooses LongRoPE's factors for the whole batch."""
    if short_context is None:
        return None
    length = position_ids.max().item() + 1
    if past and length - position_ids.shape[1] <= short_context < length:
        raise ValueError(
            f"past {short_context} tokens LongRoPE gives the cached ones other angles: "
            "read the whole sequence in one call, from a sequence_len_offset of 0"
        )
    return position_ids.flatten() + short_context * (length > short_context)


def _check_ids(
    name: str, ids: Tensor, shape: list[int] | None, limit: float, ignored: int | None = None
) -> None:
    if not isinstance(ids, paddle.Tensor) or ids.dtype not in (paddle.int32, paddle.int64):
        got = ids.dtype if isinstance(ids, paddle.Tensor) else type(ids).__name__
        raise TypeError(f"{name} must be an int32 or int64 Paddle tensor, got {got}")
    if ids.ndim != 2 or 0 in ids.shape or list(ids.shape) != (shape or list(ids.shape)):
        wanted = shape or "[batch, tokens], neither 0"
        raise ValueError(f"{name} must have shape {wanted}, got {list(ids.shape)}")
    if ignored is not None:
        ids = paddle.where(ids == ignored, paddle.zeros_like(ids), ids)
    low, high = ids.min().item(), ids.max().item()
    if low < 0 or high >= limit:
        raise ValueError(f"{name} must lie in [0, {limit}), got {low if low < 0 else high}")


def _refuse_gradient(gradient: Tensor) -> None:
    raise NotImplementedError(
        "fastdeploy.models are for inference: their attention and Mamba kernels have no gradient"
    )
