"""The Gated DeltaNet branch, a linear attention whose state has a fixed size."""

from __future__ import annotations

from .._binding import Tensor
from .._binding.program import columns
from ..ops.gpu import gated_delta_rule
from ..ops.gpu.for_layers import decay_rates, gate
from ._attention import HeadNorm
from ._branch import Branch, CacheShapes
from ._config import TransformerConfig, quotient
from ._matrices import Projection
from ._mixer import FIRST_RATES, CausalConv
from ._part import Sections, Weight
from ._step import Step


class GatedDeltaNet(Branch):
    """`in_proj` has the columns of q, k, v and z, and `rates_proj` those of beta and dt. They are
    apart since quantized checkpoints leave the second as floats."""

    key, can_rewind = "linear_attention", False
    dt_bias: Tensor
    A_log: Tensor

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        quotient("linear_num_value_heads", heads, "linear_num_key_heads", key_heads)
        own = self.ranks.share_of
        self.key_heads, self.key_dim = len(own(key_heads)), config.linear_key_head_dim
        self.heads, self.value_dim = len(own(heads)), config.linear_value_head_dim
        self.channels = 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

        keys, values = key_heads * self.key_dim, heads * self.value_dim
        sections = Sections([keys, keys, values, values], key_heads)
        spans, taps = self.shares_of(sections), config.linear_conv_kernel_dim
        self.in_proj = self.first_projection(sections, spans, False)
        rates = Sections([heads, heads], key_heads)
        self.rates_proj = self.first_projection(rates, self.shares_of(rates), False)
        self.conv1d = CausalConv(config, (2 * keys + values, taps), spans[:3], has_bias=False)
        self.norm = HeadNorm(config, self.value_dim, may_be_zero_centered=False)
        self.out_proj = self.last_projection(values, False)
        for name in "dt_bias", "A_log":
            self.add_weight(name, Weight((heads,), "float32", FIRST_RATES[name], [own(heads)]))

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        return config.linear_num_key_heads % size == 0

    def cache_shapes(self, slots: int, pages: int, length: int) -> CacheShapes:
        return [
            ([slots, self.channels, self.config.linear_conv_kernel_dim - 1], None),
            ([slots, self.heads, self.key_dim, self.value_dim], "float32"),
        ]

    def forward(self, x: Tensor, step: Step) -> Projection:
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        conv_state, state = step.cache_of(self)
        projected, rates = self.in_proj(x)[0], self.rates_proj(x)[0]
        qkv = self.conv1d(columns(projected, 0, self.channels), conv_state, step)
        by_head = gated_delta_rule(
            columns(qkv, 0, self.key_heads, self.key_dim),
            columns(qkv, keys, self.key_heads, self.key_dim),
            columns(qkv, 2 * keys, self.heads, self.value_dim),
            columns(rates, self.heads, self.heads),
            columns(rates, 0, self.heads),
            decay_rates(self.A_log),
            self.dt_bias,
            state,
            *step.sequences,
        )
        y = columns(by_head, 0, values)
        self.norm(y, 0, self.heads)
        return self.out_proj(gate(y, columns(projected, self.channels, values), "silu"))
