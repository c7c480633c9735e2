"""The feed-forward branch."""

from __future__ import annotations

from .._binding import Tensor
from ..ops.gpu.for_layers import activate
from ._branch import Branch
from ._config import TransformerConfig
from ._matrices import Projection
from ._multipliers import Multipliers
from ._part import Sections
from ._step import Step


class MLP(Branch):
    """When gated, `up_proj` has the gate's columns and then the linear ones."""

    key, works_row_by_row = "mlp", True

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        width, bias = mlp_width(config), config.add_bias_linear
        self.activation, self.gated = config.activation_func, config.gated_linear_unit
        sections = Sections([width] * (1 + self.gated))
        columns, (gate_factor, down_factor) = self.shares_of(sections), config.mlp_multipliers
        self.multipliers = Multipliers([gate_factor, 1][: len(columns)], columns)
        self.multiplier *= down_factor
        self.up_proj = self.first_projection(sections, columns, bias)
        self.down_proj = self.last_projection(width, bias)

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        return size <= mlp_width(config)

    def forward(self, x: Tensor, step: Step) -> Projection:
        wide, bias = self.multipliers(self.up_proj(x), step.device)
        return self.down_proj(activate(wide, bias, self.activation, gated=self.gated))


def mlp_width(config: TransformerConfig) -> int:
    return config.ffn_hidden_size or 4 * config.hidden_size
