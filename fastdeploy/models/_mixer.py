"""The Mamba-2 branch."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import nn

from .._binding import Tensor
from ..layers.holder import Holder, Share
from ..layers.matrices import Projection
from ..ops.gpu import causal_conv1d, gated_rms_norm, selective_scan
from ._config import TransformerConfig, quotient
from ._parts import Branch, random_start, with_bias
from .step import Step


class CausalConv(Holder):
    """Depthwise, then SiLU. The weight is [channels, width], with the newest input's tap last."""

    def __init__(self, config: TransformerConfig, channels: int, share: Share) -> None:
        super().__init__()
        width, dtype = config.mamba_conv_width, config.params_dtype
        self.add_weight(
            "weight", [channels, width], dtype, random_start(config, _by_fan_in(width)), share
        )
        if config.mamba_conv_bias:
            self.add_weight("bias", [channels], dtype, share=share)
        else:
            self.bias = None

    def forward(self, x: Tensor, state: Tensor, step: Step) -> Tensor:
        weight, bias = self.peek("weight"), self.peek("bias")
        return causal_conv1d(x, weight, bias, state, step.cu_seqlens, step.slots, step.past_lens)


class GatedNorm(Holder):
    def __init__(self, config: TransformerConfig, width: int, share: Share) -> None:
        super().__init__()
        self.add_weight("weight", [width], config.params_dtype, nn.initializer.Constant(1.0), share)
        self.group_size, self.eps = width // config.mamba_num_groups, config.layernorm_epsilon

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(
            x, gate, self.peek("weight"), group_size=self.group_size, eps=self.eps
        )


class MambaMixer(Branch):
    """`in_proj` has the columns of z, x, B, C and dt, in that order."""

    key = "mixer"

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        heads, groups, bias = _heads(config), config.mamba_num_groups, config.mamba_proj_bias
        quotient("mamba_num_heads", heads, "mamba_num_groups", groups)
        self.head_dim, self.state_dim = config.mamba_head_dim, config.mamba_state_dim
        self.dt_min, self.dt_max = config.mamba_dt_limit
        own = self.ranks.share_of
        self.heads, self.groups = len(own(heads)), len(own(groups))
        self.inner = self.heads * self.head_dim
        self.channels = self.inner + 2 * self.groups * self.state_dim

        inner, states = heads * self.head_dim, groups * self.state_dim
        channels = inner + 2 * states

        def own_channels(start: int) -> list[range]:
            x, b, c = start, start + inner, start + inner + states
            return [own(inner, start=x), own(states, start=b), own(states, start=c)]

        columns = [own(inner), *own_channels(inner), own(heads, start=inner + channels)]
        by_fan_in = _by_fan_in(config.hidden_size)
        self.in_proj = self.first_projection(inner + channels + heads, columns, bias, by_fan_in)
        self.conv1d = CausalConv(config, channels, Share(0, own_channels(0)))
        self.norm = GatedNorm(config, inner, Share(0, [own(inner)]))
        self.out_proj = self.last_projection(inner, bias, branches_per_layer=1)
        starts = _first_rates(heads) if config.perform_initialization else [None] * 3
        for name, start in zip(("dt_bias", "A_log", "D"), starts, strict=True):
            self.add_weight(name, [heads], "float32", start, Share(0, [own(heads)]))

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        return config.mamba_num_groups % size == 0

    def new_cache(self, slots: int, pages: int, length: int) -> tuple[Tensor, Tensor]:
        taps = self.conv1d.peek("weight")
        return (
            paddle.empty([slots, self.channels, taps.shape[1] - 1], taps.dtype),
            paddle.empty([slots, self.heads, self.head_dim, self.state_dim], "float32"),
        )

    def forward(self, x: Tensor, step: Step) -> Projection:
        inner, groups = self.inner, self.groups
        conv_state, scan_state = step.caches[self.layer_number]
        projected = with_bias(*self.in_proj(x))
        z, dt = projected[:, :inner], projected[:, -self.heads :]
        xbc = self.conv1d(projected[:, inner : -self.heads], conv_state, step)
        bc = xbc[:, inner:].reshape([0, 2 * groups, self.state_dim])
        y = selective_scan(
            xbc[:, :inner].reshape([0, self.heads, self.head_dim]),
            dt,
            -self.peek("A_log").exp(),
            bc[:, :groups],
            bc[:, groups:],
            self.peek("D"),
            self.peek("dt_bias"),
            scan_state,
            step.cu_seqlens,
            step.slots,
            step.past_lens,
            dt_min=self.dt_min,
            dt_max=self.dt_max,
        )
        return self.out_proj(self.norm(y.reshape_([0, inner]), z))


def _heads(config: TransformerConfig) -> int:
    return config.mamba_num_heads or quotient(
        "2 * hidden_size", 2 * config.hidden_size, "mamba_head_dim", config.mamba_head_dim
    )


def _first_rates(heads: int) -> list[Tensor]:
    """dt_bias, A_log and D."""
    dt = paddle.uniform([heads], "float32", math.log(0.001), math.log(0.1)).exp()
    inverse_of_softplus = paddle.expm1(dt).log()
    return [
        inverse_of_softplus,
        paddle.uniform([heads], "float32", 1.0, 16.0).log(),
        paddle.ones([heads], "float32"),
    ]


def _by_fan_in(fan_in: int) -> Any:
    return nn.initializer.Uniform(-(fan_in**-0.5), fan_in**-0.5)
