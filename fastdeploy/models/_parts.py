"""The small layers that hold parameters, and the residual branch that is built of them."""

from __future__ import annotations

from typing import Any, ClassVar, TypeAlias

import paddle
from paddle import nn

from .._binding import Tensor
from ..ops.gpu import embedding_gather
from ..ops.gpu._layers import add_norm
from ._config import TransformerConfig

# A matrix product, and its bias if it has one. The op that reads the product adds the bias.
Projection: TypeAlias = tuple[Tensor, Tensor | None]


def parameter(shape: list[int], dtype: str, initializer: Any = None) -> Tensor:
    """A frozen parameter, zero by default."""
    initializer = initializer or nn.initializer.Constant(0.0)
    return nn.Layer().create_parameter(
        shape, paddle.ParamAttr(initializer=initializer, trainable=False), dtype
    )


def matrix(config: TransformerConfig, shape: list[int], initializer: Any = None) -> Tensor:
    """A weight that starts random: by default normal, with the config's deviation."""
    weight = parameter(shape, config.params_dtype)
    if config.perform_initialization:
        # Paddle 2 draws no 16-bit numbers on the CPU.
        initializer = initializer or nn.initializer.Normal(0.0, config.init_method_std)
        weight.set_value(parameter(shape, "float32", initializer).astype(weight.dtype))
    return weight


class Linear(nn.Layer):
    """The weight is [in, out], as in `paddle.nn.Linear`."""

    def __init__(
        self, config: TransformerConfig, shape: list[int], bias: bool, initializer: Any = None
    ) -> None:
        super().__init__()
        self.weight = matrix(config, shape, initializer)
        self.bias = parameter(shape[1:], config.params_dtype) if bias else None

    def forward(self, x: Tensor) -> Projection:
        return paddle.matmul(x, self.weight), self.bias


def with_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product.add_(bias)


class Table(nn.Layer):
    """A row of `hidden_size` for each token or position."""

    def __init__(self, config: TransformerConfig, rows: int) -> None:
        super().__init__()
        self.weight = matrix(config, [rows, config.hidden_size])

    def forward(self, ids: Tensor) -> Tensor:
        return embedding_gather(ids, self.weight)


class ResidualNorm(nn.Layer):
    """Adds the previous branch's update to the residual stream in place, and normalises the sum."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        shape, dtype = [config.hidden_size], config.params_dtype
        self.eps, self.is_layer_norm = config.layernorm_epsilon, config.normalization == "LayerNorm"
        self.weight = parameter(shape, dtype, nn.initializer.Constant(1.0))
        self.bias = parameter(shape, dtype) if self.is_layer_norm else None

    def forward(self, residual: Tensor, update: Projection) -> Tensor:
        return add_norm(residual, *update, self.weight, self.bias, self.eps, self.is_layer_norm)


class Branch(nn.Layer):
    """A pre-norm residual branch. `forward(x, step)` turns `input_norm`'s output into an update."""

    # Its attribute in a decoder layer, and so a part of its keys in saved state dicts.
    key: ClassVar[str]

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__()
        self.layer_number = layer_number
        self.input_norm = ResidualNorm(config)

    def new_cache(self, slots: int, length: int) -> tuple[Tensor, Tensor] | None:
        """Unset memory for what the branch remembers. A fresh sequence reads none of it."""
        return None


def output_initializer(config: TransformerConfig, branches_per_layer: int = 2) -> Any:
    """For a branch's last matrix: the residual stream's variance must not grow with depth."""
    branches = branches_per_layer * config.num_layers
    return nn.initializer.Normal(0.0, config.init_method_std / branches**0.5)
