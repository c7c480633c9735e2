"""The feed-forward branch."""

from __future__ import annotations

from .._binding import Tensor
from ..ops.gpu.for_layers import activate
from ._branch import Branch
from ._config import TransformerConfig
from ._matrices import Projection
from ._part import Sections
from ._step import Step


class MLP(Branch):
    """When gated, `up_proj` has the gate's columns and then the linear ones."""

    key = "mlp"

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        width, bias = mlp_width(config), config.add_bias_linear
        self.activation, self.gated = config.activation_func, config.gated_linear_unit
        columns = [self.ranks.share_of(width, start=half * width) for half in range(1 + self.gated)]
        self.up_proj = self.first_projection(Sections([width] * len(columns)), columns, bias)
        self.down_proj = self.last_projection(width, bias)

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        return size <= mlp_width(config)

    def forward(self, x: Tensor, step: Step) -> Projection:
        wide, bias = self.up_proj(x)
        return self.down_proj(activate(wide, bias, self.activation, gated=self.gated))


def mlp_width(config: TransformerConfig) -> int:
    return config.ffn_hidden_size or 4 * config.hidden_size
