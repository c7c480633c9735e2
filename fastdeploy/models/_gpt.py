"""The transformer decoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..network import Model, ModelSpec, TransformerConfig
from ._language_model import LanguageModel


class GPTModel(LanguageModel):
    """Layers of attention and an MLP: GPT-2's layout by default, Llama's by options.

    Args:
        max_sequence_length: The rows of the table of learned positions.
        pre_process: Build the embedding. If false, the input comes from `set_input_tensor`.
        post_process: Build the final norm and the head. If false, hidden states are returned.
        share_embeddings_and_output_weights: Use the word embeddings as the head.
        position_embedding_type: "learned_absolute", "rope" or "none".
        rope_scaling: As in transformers' configs, with `rope_type` "linear", "llama3", "yarn" or
            "longrope".

    Example:
        >>> import paddle
        >>> model = GPTModel(TransformerConfig(2, 12, 4), vocab_size=100, max_sequence_length=4)
        >>> list(model(paddle.to_tensor([[5, 6, 7]])).shape)
        [1, 3, 100]
    """

    def __init__(
        self,
        config: TransformerConfig,
        vocab_size: int,
        max_sequence_length: int,
        *,
        pre_process: bool = True,
        post_process: bool = True,
        share_embeddings_and_output_weights: bool = True,
        position_embedding_type: str = "learned_absolute",
        rotary_base: float = 10000,
        rope_scaling: Mapping[str, Any] | None = None,
    ) -> None:
        spec = ModelSpec(
            config,
            vocab_size,
            max_sequence_length,
            pre_process=pre_process,
            post_process=post_process,
            share_embeddings_and_output_weights=share_embeddings_and_output_weights,
            position_embedding_type=position_embedding_type,
            rotary_base=rotary_base,
            rope_scaling=rope_scaling,
        )
        super().__init__(Model(spec))
