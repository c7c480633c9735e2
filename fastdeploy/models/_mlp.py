"""The feed-forward branch."""

from __future__ import annotations

from .._binding import Tensor
from ..ops.gpu._layers import activate
from ._config import TransformerConfig
from ._parts import Branch, Linear, Projection, output_initializer
from ._step import Step


class MLP(Branch):
    """When gated, `up_proj` has the gate's columns and then the linear ones."""

    key = "mlp"

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        hidden, bias = config.hidden_size, config.add_bias_linear
        width = config.ffn_hidden_size or 4 * hidden
        self.activation, self.gated = config.activation_func, config.gated_linear_unit
        self.up_proj = Linear(config, [hidden, 2 * width if self.gated else width], bias)
        self.down_proj = Linear(config, [width, hidden], bias, output_initializer(config))

    def forward(self, x: Tensor, step: Step) -> Projection:
        wide, bias = self.up_proj(x)
        return self.down_proj(activate(wide, bias, self.activation, gated=self.gated))
