"""The Mamba-2 branch."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import nn

from .._binding import Tensor
from ..ops.gpu import causal_conv1d, gated_rms_norm, selective_scan
from ._config import TransformerConfig, quotient
from ._parts import (
    Branch,
    Linear,
    Projection,
    matrix,
    output_initializer,
    parameter,
    with_bias,
)
from ._step import Step


class CausalConv(nn.Layer):
    """Depthwise, then SiLU. The weight is [channels, width], with the newest input's tap last."""

    def __init__(self, config: TransformerConfig, channels: int) -> None:
        super().__init__()
        width = config.mamba_conv_width
        self.weight = matrix(config, [channels, width], _by_fan_in(width))
        self.bias = parameter([channels], config.params_dtype) if config.mamba_conv_bias else None

    def forward(self, x: Tensor, state: Tensor, step: Step) -> Tensor:
        return causal_conv1d(
            x, self.weight, self.bias, state, step.cu_seqlens, step.slots, step.past_lens
        )


class GatedNorm(nn.Layer):
    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.weight = parameter([width], config.params_dtype, nn.initializer.Constant(1.0))
        self.group_size, self.eps = width // config.mamba_num_groups, config.layernorm_epsilon

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, group_size=self.group_size, eps=self.eps)


class MambaMixer(Branch):
    """`in_proj` has the columns of z, x, B, C and dt, in that order."""

    key = "mixer"

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        hidden, bias = config.hidden_size, config.mamba_proj_bias
        self.head_dim, self.state_dim = config.mamba_head_dim, config.mamba_state_dim
        self.heads = config.mamba_num_heads or quotient(
            "2 * hidden_size", 2 * hidden, "mamba_head_dim", self.head_dim
        )
        self.groups = config.mamba_num_groups
        quotient("mamba_num_heads", self.heads, "mamba_num_groups", self.groups)
        self.dt_min, self.dt_max = config.mamba_dt_limit
        self.inner = self.heads * self.head_dim
        self.channels = self.inner + 2 * self.groups * self.state_dim

        in_width = self.inner + self.channels + self.heads
        self.in_proj = Linear(config, [hidden, in_width], bias, _by_fan_in(hidden))
        self.conv1d = CausalConv(config, self.channels)
        self.dt_bias, self.A_log, self.D = (parameter([self.heads], "float32") for _ in range(3))
        self.norm = GatedNorm(config, self.inner)
        self.out_proj = Linear(config, [self.inner, hidden], bias, output_initializer(config, 1))
        if config.perform_initialization:
            dt = paddle.uniform([self.heads], "float32", math.log(0.001), math.log(0.1)).exp()
            self.dt_bias.set_value(paddle.expm1(dt).log())  # the inverse of softplus
            self.A_log.set_value(paddle.uniform([self.heads], "float32", 1.0, 16.0).log())
            self.D.set_value(paddle.ones([self.heads], "float32"))

    def new_cache(self, slots: int, length: int) -> tuple[Tensor, Tensor]:
        taps = self.conv1d.weight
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
            -self.A_log.exp(),
            bc[:, :groups],
            bc[:, groups:],
            self.D,
            self.dt_bias,
            scan_state,
            step.cu_seqlens,
            step.slots,
            step.past_lens,
            dt_min=self.dt_min,
            dt_max=self.dt_max,
        )
        return self.out_proj(self.norm(y.reshape_([0, inner]), z))


def _by_fan_in(fan_in: int) -> Any:
    return nn.initializer.Uniform(-(fan_in**-0.5), fan_in**-0.5)
