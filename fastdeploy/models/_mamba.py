"""The hybrid of Mamba, attention and MLP layers."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ..network import BRANCHES, Model, ModelSpec, TransformerConfig, layer_pattern
from ._language_model import LanguageModel
from ._layers import LAYERS

# The layer that each symbol of a pattern stands for.
mamba_stack_spec: Mapping[str, Any] = MappingProxyType(
    {symbol: LAYERS[BRANCHES[symbol]] for symbol in "M*-"}
)


class MambaModel(LanguageModel):
    """Layers of one branch each: a Mamba-2 mixer (M), attention (*) or an MLP (-).

    Args:
        mamba_stack_spec: Pass `mamba_stack_spec`.
        hybrid_attention_ratio: The share of attention layers, which are spread evenly.
        hybrid_mlp_ratio: The share of MLP layers.
        hybrid_override_pattern: A symbol for each layer, such as "M*-". If a ratio is given too,
            the counts must agree.

    The other arguments are `GPTModel`'s, but by default the head is untied and there are no
    positions. The attribute `hybrid_pattern` holds the layers' symbols.

    Example:
        >>> config = TransformerConfig(3, 256, 4)
        >>> ratios = {"hybrid_attention_ratio": 0.3, "hybrid_mlp_ratio": 0.3}
        >>> MambaModel(config, mamba_stack_spec, 100, 4, **ratios).hybrid_pattern
        'M*-'
    """

    def __init__(
        self,
        config: TransformerConfig,
        mamba_stack_spec: Mapping[str, Any],
        vocab_size: int,
        max_sequence_length: int,
        *,
        hybrid_attention_ratio: float = 0.0,
        hybrid_mlp_ratio: float = 0.0,
        hybrid_override_pattern: str | None = None,
        pre_process: bool = True,
        post_process: bool = True,
        share_embeddings_and_output_weights: bool = False,
        position_embedding_type: str = "none",
        rotary_base: float = 10000,
        rope_scaling: Mapping[str, Any] | None = None,
    ) -> None:
        pattern = layer_pattern(
            config.num_layers, hybrid_attention_ratio, hybrid_mlp_ratio, hybrid_override_pattern
        )
        spec = ModelSpec(
            config,
            vocab_size,
            max_sequence_length,
            pattern,
            pre_process=pre_process,
            post_process=post_process,
            share_embeddings_and_output_weights=share_embeddings_and_output_weights,
            position_embedding_type=position_embedding_type,
            rotary_base=rotary_base,
            rope_scaling=rope_scaling,
        )
        # Our own layers are made with the rest, so that weights are drawn in their order.
        kinds = {symbol: vars(kind).get("part", kind) for symbol, kind in mamba_stack_spec.items()}
        super().__init__(Model(spec, kinds))

    @property
    def hybrid_pattern(self) -> str | None:
        return self.spec.hybrid_pattern
