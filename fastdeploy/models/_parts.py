"""A config's small layers, and the residual branch that is built of them."""

from __future__ import annotations

from typing import Any, ClassVar

from paddle import nn

from .._binding import Tensor
from ..distributed.ranks import Ranks
from ..layers.holder import Holder
from ..layers.matrices import Linear, Projection, Table
from ..ops.gpu.for_layers import add_norm
from ._config import TransformerConfig, ranks_of


def random_start(config: TransformerConfig, initializer: Any = None) -> Any:
    """For a weight that starts random: by default normal, with the config's deviation."""
    if not config.perform_initialization:
        return None
    return initializer or nn.initializer.Normal(0.0, config.init_method_std)


def table(config: TransformerConfig, rows: int, ranks: Ranks) -> Table:
    return Table([rows, config.hidden_size], config.params_dtype, random_start(config), ranks)


def with_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product.add_(bias)


class ResidualNorm(Holder):
    """Adds the previous branch's update to the residual stream in place, and normalises the sum."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        shape, dtype = [config.hidden_size], config.params_dtype
        self.eps, self.is_layer_norm = config.layernorm_epsilon, config.normalization == "LayerNorm"
        self.add_weight("weight", shape, dtype, nn.initializer.Constant(1.0))
        if self.is_layer_norm:
            self.add_weight("bias", shape, dtype)
        else:
            self.bias = None

    def forward(self, residual: Tensor, update: Projection) -> Tensor:
        weight, bias = self.peek("weight"), self.peek("bias")
        return add_norm(residual, *update, weight, bias, self.eps, self.is_layer_norm)


class Branch(Holder):
    """A pre-norm residual branch. `forward(x, step)` turns `input_norm`'s output into an update.

    Over several ranks, each computes some columns of the first projection, and the last sums them.
    """

    # Its attribute in a decoder layer, and so a part of its keys in saved state dicts.
    key: ClassVar[str]

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__()
        self.config, self.layer_number, self.ranks = config, layer_number, ranks_of(config)
        self.input_norm = ResidualNorm(config)

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        raise NotImplementedError

    def new_cache(self, slots: int, pages: int, length: int) -> tuple[Tensor, Tensor] | None:
        """Unset memory for what the branch remembers. A fresh sequence reads none of it."""
        return None

    def first_projection(
        self, width: int, columns: list[range], has_bias: bool, initializer: Any = None
    ) -> Linear:
        shape, start = [self.config.hidden_size, width], random_start(self.config, initializer)
        dtype = self.config.params_dtype
        return Linear(shape, dtype, start, self.ranks, has_bias=has_bias, columns=columns)

    def last_projection(self, width: int, has_bias: bool, branches_per_layer: int = 2) -> Linear:
        config = self.config
        # The residual stream's variance must not grow with depth.
        deviation = config.init_method_std / (branches_per_layer * config.num_layers) ** 0.5
        start = random_start(config, nn.initializer.Normal(0.0, deviation))
        shape = [width, config.hidden_size]
        return Linear(shape, config.params_dtype, start, self.ranks, has_bias=has_bias)
