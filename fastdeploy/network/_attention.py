"""The causal self-attention branch."""

from __future__ import annotations

from .._binding import Tensor
from .._binding.program import columns
from ..ops.gpu import cached_attention
from ..ops.gpu.for_layers import gate, norm_heads, split_heads
from ._branch import Branch, CacheShapes, Norm, scaled
from ._config import TransformerConfig, attention_head_dim, kv_heads
from ._matrices import Projection, with_bias
from ._part import Sections
from ._step import Step


class HeadNorm(Norm):
    """RMSNorm in place, on each of a run of heads."""

    def forward(self, qkv: Tensor, first: int, count: int) -> None:
        norm_heads(qkv, self.weight, first, count, self.eps, self.offset)


class SelfAttention(Branch):
    """`qkv_proj` has the columns of all queries, all keys, all values, and all gates if any."""

    key = "self_attention"

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        heads, keys, size = config.num_attention_heads, kv_heads(config), attention_head_dim(config)
        own = self.ranks.share_of
        self.own_heads, self.head_dim = own(heads), size
        self.heads, self.kv_heads = len(own(heads)), len(own(keys))
        scale = size**-0.5 if config.softmax_scale is None else config.softmax_scale
        self.scale, self.is_gated = scale * config.key_multiplier, config.attention_output_gate
        self.input_multiplier = config.attention_in_multiplier
        self.multiplier *= config.attention_out_multiplier
        self.softcap, self.pairs_neighbours = (
            config.attn_logit_softcapping,
            config.rotary_interleaved,
        )
        is_full = layer_number - 1 in config.full_attention_layers
        self.window = None if is_full else config.sliding_window
        kind = "windowed" if self.window and config.windowed_rotary_base else "full"
        self.rotary_kind = None if layer_number - 1 in config.layers_without_rope else kind
        self.q_norm, self.k_norm = (
            HeadNorm(config, size) if config.qk_layernorm else None for _ in range(2)
        )
        bias = config.add_attention_bias
        bias = config.add_bias_linear if bias is None else bias
        counts = [heads, keys, keys, *([heads] if self.is_gated else [])]
        spans = [own(count, size, sum(counts[:i]) * size) for i, count in enumerate(counts)]
        sections = Sections([count * size for count in counts], heads)
        self.qkv_proj = self.first_projection(sections, spans, bias or config.add_qkv_bias)
        self.out_proj = self.last_projection(heads * size, bias)

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        keys = kv_heads(config)
        return config.num_attention_heads % size == 0 and (keys % size == 0 or size % keys == 0)

    def cache_shapes(self, slots: int, pages: int, length: int) -> CacheShapes:
        return [([pages, self.kv_heads, length, self.head_dim], None)] * 2

    def forward(self, x: Tensor, step: Step) -> Projection:
        qkv, bias = self.qkv_proj(scaled(x, self.input_multiplier))
        width = self.heads * self.head_dim
        if self.is_gated:
            projected, end = with_bias((qkv, bias)), width + 2 * self.kv_heads * self.head_dim
            qkv, bias, gates = columns(projected, 0, end), None, columns(projected, end, width)
        if self.q_norm is not None and self.k_norm is not None:
            qkv, bias = with_bias((qkv, bias)), None
            self.q_norm(qkv, 0, self.heads)
            self.k_norm(qkv, self.heads, self.kv_heads)
        cos, sin = step.rotations.get(self.rotary_kind, (None, None))
        q, k, v = split_heads(qkv, bias, cos, sin, self.heads, self.kv_heads, self.pairs_neighbours)
        keys, values = step.cache_of(self)
        mixed = cached_attention(
            q, k, v, keys, values, *step.sequences, block_tables=step.block_tables,
            scale=self.scale, window=self.window, softcap=self.softcap,
        )  # fmt: skip
        if step.attend_with_mask:  # the kernel takes no mask, so it has only filled the cache
            mixed = step.attend_with_mask(self, q, step)
        mixed = columns(mixed, 0, width)
        return self.out_proj(gate(mixed, gates, "sigmoid") if self.is_gated else mixed)
