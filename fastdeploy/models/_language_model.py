"""What GPTModel and MambaModel share, which is all but their layouts and defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import paddle
from paddle import nn

from .._binding import Tensor
from .._binding.paddle_device import device_of, on_device, require_gpu
from .._checks import check_choice, check_int
from ._config import TransformerConfig, attention_head_dim
from ._decoder import Decoder, Embedding
from ._inference_params import InferenceParams
from ._mask import hidden_keys
from ._mixer import MambaMixer
from ._parts import Branch, Table
from ._rotary import Rotary
from ._step import Step

Model = TypeVar("Model", bound="LanguageModel")


class LanguageModel(nn.Layer):
    def __init__(
        self,
        config: TransformerConfig,
        layout: Sequence[Sequence[type[Branch]]],
        vocab_size: int,
        max_sequence_length: int,
        *,
        pre_process: bool,
        post_process: bool,
        share_embeddings_and_output_weights: bool,
        position_embedding_type: str,
        rotary_base: float,
        rope_scaling: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        check_int("vocab_size", vocab_size, 1)
        check_int("max_sequence_length", max_sequence_length, 1)
        check_choice(
            "position_embedding_type", position_embedding_type, ("learned_absolute", "rope", "none")
        )
        self.config = config
        self.vocab_size, self.max_sequence_length = vocab_size, max_sequence_length
        self.pre_process, self.post_process = pre_process, post_process
        self.share_embeddings_and_output_weights = share_embeddings_and_output_weights
        self.position_embedding_type = position_embedding_type
        # Attention can forget its last tokens by overwriting them. A Mamba state cannot.
        self._can_rewind = not any(MambaMixer in branches for branches in layout)

        rotary = None
        if position_embedding_type == "rope":
            rotary = Rotary(attention_head_dim(config), rotary_base, rope_scaling)
        positions = max_sequence_length if position_embedding_type == "learned_absolute" else None
        # A last stage has no embedding to share, so it holds a copy.
        has_own_head = post_process and not (share_embeddings_and_output_weights and pre_process)
        with on_device("cpu" if config.use_cpu_initialization else paddle.get_device()):
            self.embedding = Embedding(config, vocab_size, positions) if pre_process else None
            self.decoder = Decoder(config, layout, rotary, post_process)
            self.output_layer = Table(config, vocab_size) if has_own_head else None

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
            labels: [b, s], not shifted.
            inference_params: Caches to continue from and add to.

        Returns:
            Logits [b, s, vocab_size]; with `labels`, each token's loss [b, s]; without
            `post_process`, hidden states [s, b, hidden_size].
        """
        with on_device(self._device()):
            with paddle.no_grad():
                output = self._run(
                    input_ids, position_ids, attention_mask, labels, inference_params
                )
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

        Returns the missing keys and the unexpected ones. If `strict`, there must be neither.
        """
        own = self.state_dict()
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            raise ValueError(f"state_dict has missing keys {missing} and unexpected {unexpected}")
        values = {}
        for name in own.keys() - missing:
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

    def _device(self) -> str:
        return device_of(self._any_weight())

    def _any_weight(self) -> Tensor:
        return next(self.decoder.layers[0].children()).input_norm.weight

    def _head_weight(self) -> Tensor:
        assert self.post_process
        table = self.output_layer or self.embedding.word_embeddings  # type: ignore[union-attr]
        return table.weight

    def _head(self, hidden: Tensor) -> Tensor:
        return paddle.matmul(hidden, self._head_weight(), transpose_y=True)

    def _run(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        labels: Tensor | None,
        params: InferenceParams | None,
    ) -> Tensor:
        if self._device() == "cpu" and self._any_weight().dtype != paddle.float32:
            raise TypeError(
                f"on the CPU a model must be float32, got {self._any_weight().dtype}: "
                "Paddle has no 16-bit matrix product there"
            )
        if self.embedding is None:
            stage_input = self._stage_input()
            batch, new = stage_input.shape[:2]
        else:
            _check_ids("input_ids", input_ids, None, self.vocab_size)
            batch, new = input_ids.shape
        if labels is not None:
            if not self.post_process:
                raise ValueError("labels need a model with post_process")
            _check_ids("labels", labels, [batch, new], self.vocab_size)

        step = self._step(batch, new, position_ids, attention_mask, params)
        if self.embedding is None:
            hidden, added = stage_input.reshape([batch * new, -1]).clone(), None
        else:
            hidden, added = self.embedding(input_ids.flatten(), step.positions)
        hidden = self.decoder(hidden, added, step)

        if not self.post_process:
            return hidden.reshape([batch, new, -1]).transpose([1, 0, 2]).contiguous()
        logits = self._head(hidden).reshape([batch, new, -1])
        if labels is None:
            return logits
        logits = logits.astype("float32")
        return logits.logsumexp(-1) - logits.take_along_axis(labels.unsqueeze(-1), -1).squeeze(-1)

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
    ) -> Step:
        """Describes a rectangular batch as packed tokens."""
        params = params or InferenceParams(batch, new)
        first, past = params.batch_size_offset, params.sequence_len_offset
        if position_ids is None:
            position_ids = paddle.arange(past, past + new).tile([batch, 1])
        is_learned = self.pre_process and self.position_embedding_type == "learned_absolute"
        limit = self.max_sequence_length if is_learned else math.inf
        _check_ids("position_ids", position_ids, [batch, new], limit)
        hidden = hidden_keys(attention_mask, batch, self.config.num_attention_heads, new, past)
        return Step(
            caches=params._claim(self.decoder, batch, new, self._can_rewind),
            positions=position_ids.flatten(),
            cu_seqlens=paddle.arange(0, batch * new + 1, new, "int32"),
            slots=paddle.arange(first, first + batch, dtype="int32"),
            past_lens=paddle.full([batch], past, "int32"),
            hidden_keys=hidden,
        )


def _check_ids(name: str, ids: Tensor, shape: list[int] | None, limit: float) -> None:
    if not isinstance(ids, paddle.Tensor) or ids.dtype not in (paddle.int32, paddle.int64):
        got = ids.dtype if isinstance(ids, paddle.Tensor) else type(ids).__name__
        raise TypeError(f"{name} must be an int32 or int64 Paddle tensor, got {got}")
    if ids.ndim != 2 or 0 in ids.shape or list(ids.shape) != (shape or list(ids.shape)):
        wanted = shape or "[batch, tokens], neither 0"
        raise ValueError(f"{name} must have shape {wanted}, got {list(ids.shape)}")
    low, high = ids.min().item(), ids.max().item()
    if low < 0 or high >= limit:
        raise ValueError(f"{name} must lie in [0, {limit}), got {low if low < 0 else high}")


def _refuse_gradient(gradient: Tensor) -> None:
    raise NotImplementedError(
        "fastdeploy.models are for inference: their attention and Mamba kernels have no gradient"
    )
