"""The causal self-attention branch."""

from __future__ import annotations

import paddle

from .._binding import Tensor
from ..ops.gpu import cached_attention
from ..ops.gpu._layers import split_heads
from ._config import TransformerConfig, attention_head_dim, kv_heads
from ._mask import masked_attention
from ._parts import Branch, Linear, Projection, output_initializer
from ._step import Step


class SelfAttention(Branch):
    """`qkv_proj` has the columns of all query heads, then all key heads, then all value heads."""

    key = "self_attention"

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        self.heads, self.kv_heads = config.num_attention_heads, kv_heads(config)
        self.head_dim = attention_head_dim(config)
        self.scale = self.head_dim**-0.5 if config.softmax_scale is None else config.softmax_scale
        hidden, bias = config.hidden_size, config.add_attention_bias
        bias = config.add_bias_linear if bias is None else bias
        qkv_width = (self.heads + 2 * self.kv_heads) * self.head_dim
        self.qkv_proj = Linear(config, [hidden, qkv_width], bias)
        self.out_proj = Linear(
            config, [self.heads * self.head_dim, hidden], bias, output_initializer(config)
        )

    def new_cache(self, slots: int, length: int) -> tuple[Tensor, Tensor]:
        shape, dtype = [slots, self.kv_heads, length, self.head_dim], self.qkv_proj.weight.dtype
        return paddle.empty(shape, dtype), paddle.empty(shape, dtype)

    def forward(self, x: Tensor, step: Step) -> Projection:
        qkv, bias = self.qkv_proj(x)
        q, k, v = split_heads(qkv, bias, *step.rotation, self.heads, self.kv_heads)
        cache = step.caches[self.layer_number]
        mixed = cached_attention(
            q, k, v, *cache, step.cu_seqlens, step.slots, step.past_lens, scale=self.scale
        )
        if step.hidden_keys is not None:
            # The kernel takes no mask, so here it has only served to fill the cache.
            mixed = masked_attention(q, *cache, step.slots, step.hidden_keys, self.scale)
        return self.out_proj(mixed.reshape_([0, -1]))
