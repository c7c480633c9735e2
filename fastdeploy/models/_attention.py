"""The causal self-attention branch."""

from __future__ import annotations

import paddle

from .._binding import Tensor
from ..layers.matrices import Projection
from ..ops.gpu import cached_attention
from ..ops.gpu.for_layers import split_heads
from ._config import TransformerConfig, attention_head_dim, kv_heads
from ._mask import masked_attention
from ._parts import Branch
from .step import Step


class SelfAttention(Branch):
    """`qkv_proj` has the columns of all query heads, then all key heads, then all value heads."""

    key = "self_attention"

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        heads, keys, size = config.num_attention_heads, kv_heads(config), attention_head_dim(config)
        own = self.ranks.share_of
        self.own_heads, self.head_dim = own(heads), size
        self.heads, self.kv_heads = len(own(heads)), len(own(keys))
        self.scale = size**-0.5 if config.softmax_scale is None else config.softmax_scale
        bias = config.add_attention_bias
        bias = config.add_bias_linear if bias is None else bias
        columns = [
            own(heads, size),
            own(keys, size, heads * size),
            own(keys, size, (heads + keys) * size),
        ]
        self.qkv_proj = self.first_projection((heads + 2 * keys) * size, columns, bias)
        self.out_proj = self.last_projection(heads * size, bias)

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        keys = kv_heads(config)
        return config.num_attention_heads % size == 0 and (keys % size == 0 or size % keys == 0)

    def new_cache(self, slots: int, pages: int, length: int) -> tuple[Tensor, Tensor]:
        shape = [pages, self.kv_heads, length, self.head_dim]
        dtype = self.input_norm.peek("weight").dtype
        return paddle.empty(shape, dtype), paddle.empty(shape, dtype)

    def forward(self, x: Tensor, step: Step) -> Projection:
        qkv, bias = self.qkv_proj(x)
        q, k, v = split_heads(qkv, bias, *step.rotation, self.heads, self.kv_heads)
        cache, sequences = (
            step.caches[self.layer_number],
            (step.cu_seqlens, step.slots, step.past_lens),
        )
        mixed = cached_attention(
            q, k, v, *cache, *sequences, scale=self.scale, block_tables=step.block_tables
        )
        if (hidden := step.hidden_keys) is not None:
            if hidden.shape[1] > 1:
                hidden = hidden[:, self.own_heads.start : self.own_heads.stop]
            # The kernel takes no mask, so here it has only served to fill the cache.
            mixed = masked_attention(q, *cache, step.slots, hidden, self.scale)
        return self.out_proj(mixed.flatten(1))
