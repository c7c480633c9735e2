"""The small layers that hold parameters, and the residual branch that is built of them."""

from __future__ import annotations

from typing import Any, ClassVar

import paddle
from paddle import nn

from fastdeploy._dispatch import Tensor
from fastdeploy.models._config import TransformerConfig
from fastdeploy.ops.gpu import embedding_gather, gated_rms_norm


def parameter(shape: list[int], dtype: str, initializer: Any = None) -> Tensor:
    """A frozen parameter, zero by default."""
    initializer = initializer or nn.initializer.Constant(0.0)
    return nn.Layer().create_parameter(
        shape, paddle.ParamAttr(initializer=initializer, trainable=False), dtype
    )


def matrix(config: TransformerConfig, shape: list[int], initializer: Any = None) -> Tensor:
    """A weight that starts random: by default normal, with the config's deviation."""
    initializer = initializer or nn.initializer.Normal(0.0, config.init_method_std)
    return parameter(
        shape, config.params_dtype, initializer if config.perform_initialization else None
    )


class Linear(nn.Layer):
    """The weight is [in, out], as in `paddle.nn.Linear`."""

    def __init__(
        self, config: TransformerConfig, shape: list[int], bias: bool, initializer: Any = None
    ) -> None:
        super().__init__()
        self.weight = matrix(config, shape, initializer)
        self.bias = parameter(shape[1:], config.params_dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        product, bias = paddle.matmul(x, self.weight), self.bias
        return product if bias is None else product.add_(bias)


class Table(nn.Layer):
    """A row of `hidden_size` for each token or position."""

    def __init__(self, config: TransformerConfig, rows: int) -> None:
        super().__init__()
        self.weight = matrix(config, [rows, config.hidden_size])

    def forward(self, ids: Tensor) -> Tensor:
        return embedding_gather(ids, self.weight)


class RMSNorm(nn.Layer):
    def __init__(self, config: TransformerConfig, width: int, groups: int = 1) -> None:
        super().__init__()
        self.weight = parameter([width], config.params_dtype, nn.initializer.Constant(1.0))
        self.group_size, self.eps = width // groups, config.layernorm_epsilon

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, group_size=self.group_size, eps=self.eps)


class LayerNorm(nn.Layer):
    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.weight = parameter([width], config.params_dtype, nn.initializer.Constant(1.0))
        self.bias = parameter([width], config.params_dtype)
        self.width, self.eps = width, config.layernorm_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, self.width, self.weight, self.bias, self.eps)


def hidden_norm(config: TransformerConfig) -> nn.Layer:
    kind = RMSNorm if config.normalization == "RMSNorm" else LayerNorm
    return kind(config, config.hidden_size)


class Branch(nn.Layer):
    """One pre-norm residual branch: `forward(hidden, step)` gives what to add to [T, hidden]."""

    # Its attribute in a decoder layer, and so a part of its keys in saved state dicts.
    key: ClassVar[str]

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__()
        self.layer_number = layer_number
        self.input_norm = hidden_norm(config)

    def new_cache(self, slots: int, length: int) -> tuple[Tensor, Tensor] | None:
        """Unset memory for what the branch remembers. A fresh sequence reads none of it."""
        return None


def output_initializer(config: TransformerConfig, branches_per_layer: int = 2) -> Any:
    """For a branch's last matrix: the residual stream's variance must not grow with depth."""
    branches = branches_per_layer * config.num_layers
    return nn.initializer.Normal(0.0, config.init_method_std / branches**0.5)
