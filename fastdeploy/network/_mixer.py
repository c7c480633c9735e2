"""The Mamba-2 branch."""

from __future__ import annotations

import math

from .._binding import Tensor
from .._binding.program import columns
from ..ops.gpu import causal_conv1d, gated_rms_norm, selective_scan
from ..ops.gpu.for_layers import decay_rates, gate
from ._branch import Branch, CacheShapes, scaled
from ._config import TransformerConfig, quotient
from ._matrices import Projection, with_bias
from ._multipliers import Multipliers
from ._part import ONES, Part, Sections, Start, Weight
from ._step import Step
from ._stored import MOST_OWN_ROWS

# The length of the chunks in which a GPU scans a long prompt.
_CHUNK_SIZE = 256


class CausalConv(Part):
    """Depthwise, then SiLU. The weight is [channels, width], with the newest input's tap last."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, config: TransformerConfig, shape: tuple[int, int], spans: list[range], has_bias: bool
    ) -> None:
        super().__init__()
        dtype = config.params_dtype
        self.add_weight("weight", Weight(shape, dtype, _by_fan_in(shape[1]), spans))
        self.add_weight("bias", Weight(shape[:1], dtype, spans=spans) if has_bias else None)

    def forward(self, x: Tensor, state: Tensor, step: Step) -> Tensor:
        return causal_conv1d(x, self.weight, self.bias, state, *step.sequences)


class GatedNorm(Part):
    weight: Tensor

    def __init__(self, config: TransformerConfig, width: int, spans: list[range]) -> None:
        super().__init__()
        self.add_weight("weight", Weight((width,), config.params_dtype, ONES, spans))
        self.group_size, self.eps = width // config.mamba_num_groups, config.layernorm_epsilon
        self.gates_first = config.mamba_norm == "after_gate"

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        early = z if self.gates_first else None
        normed = gated_rms_norm(x, early, self.weight, group_size=self.group_size, eps=self.eps)
        return normed if self.gates_first else gate(normed, z, "silu")


class MambaMixer(Branch):
    """`in_proj` has the columns of z, x, B, C and dt, in that order."""

    key, can_rewind = "mixer", False
    dt_bias: Tensor
    A_log: Tensor
    D: Tensor

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        heads, groups, bias = mamba_heads(config), config.mamba_num_groups, config.mamba_proj_bias
        quotient("mamba_num_heads", heads, "mamba_num_groups", groups)
        self.head_dim, self.state_dim = config.mamba_head_dim, config.mamba_state_dim
        self.dt_min, self.dt_max = config.mamba_dt_limit
        own = self.ranks.share_of
        self.heads, self.groups = len(own(heads)), len(own(groups))
        self.inner = self.heads * self.head_dim
        self.channels = self.inner + 2 * self.groups * self.state_dim

        inner, states = heads * self.head_dim, groups * self.state_dim
        sections = Sections([inner, inner, states, states, heads])
        spans, convolved = self.shares_of(sections), Sections(sections.sizes[1:4])
        self.in_proj = self.first_projection(sections, spans, bias, _by_fan_in(config.hidden_size))
        shape, has_bias = (sum(convolved.sizes), config.mamba_conv_width), config.mamba_conv_bias
        self.conv1d = CausalConv(config, shape, self.shares_of(convolved), has_bias)
        self.norm = None if config.mamba_norm == "none" else GatedNorm(config, inner, spans[:1])
        self.out_proj = self.last_projection(inner, bias, branches_per_layer=1)
        for name, start in FIRST_RATES.items():
            self.add_weight(name, Weight((heads,), "float32", start, [own(heads)]))

        self.input_multiplier = config.mamba_in_multiplier
        self.multipliers = Multipliers(tuple(config.mamba_multipliers), spans)
        self.multiplier *= config.mamba_out_multiplier
        if config.mamba_beside_attention:
            self.input_norm = None

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        return config.mamba_num_groups % size == 0

    def cache_shapes(self, slots: int, pages: int, length: int) -> CacheShapes:
        return [
            ([slots, self.channels, self.config.mamba_conv_width - 1], None),
            ([slots, self.heads, self.head_dim, self.state_dim], "float32"),
        ]

    def forward(self, x: Tensor, step: Step) -> Projection:
        inner, states = self.inner, (self.groups, self.state_dim)
        conv_state, scan_state = step.cache_of(self)
        projection = self.in_proj(scaled(x, self.input_multiplier))
        projected = with_bias(self.multipliers(projection, step.device))
        xbc = self.conv1d(columns(projected, inner, self.channels), conv_state, step)
        # A recorded step has -1 rows, so its bits never depend on how a prompt was cut.
        is_long = x.shape[0] > MOST_OWN_ROWS
        y = selective_scan(
            columns(xbc, 0, self.heads, self.head_dim),
            columns(projected, inner + self.channels, self.heads),
            decay_rates(self.A_log),
            columns(xbc, inner, *states),
            columns(xbc, inner + math.prod(states), *states),
            self.D,
            self.dt_bias,
            scan_state,
            *step.sequences,
            dt_min=self.dt_min,
            dt_max=self.dt_max,
            chunk_size=_CHUNK_SIZE if is_long and step.device.is_gpu else None,
        )
        y, z = columns(y, 0, inner), columns(projected, 0, inner)
        return self.out_proj(gate(y, z, "silu") if self.norm is None else self.norm(y, z))


def mamba_heads(config: TransformerConfig) -> int:
    return config.mamba_num_heads or quotient(
        "2 * hidden_size", 2 * config.hidden_size, "mamba_head_dim", config.mamba_head_dim
    )


def _by_fan_in(fan_in: int) -> Start:
    return Start("uniform", -(fan_in**-0.5), fan_in**-0.5)


def _log(x: Tensor) -> Tensor:
    return x.log()


def _before_softplus(log_dt: Tensor) -> Tensor:
    return log_dt.exp().expm1().log()


FIRST_RATES = {
    "dt_bias": Start("uniform", math.log(0.001), math.log(0.1), _before_softplus),
    "A_log": Start("uniform", 1.0, 16.0, _log),
    "D": ONES,
}
