"""Each part of a model as a Paddle layer, which has parameters and runs that part's `forward`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase

from .. import network
from .._binding import Tensor
from ..devices.paddle import find
from ..distributed import collectives
from ..distributed.shares import Share
from ..distributed.split_layer import SplitLayer
from ..network import Part, TransformerConfig, Weight
from ..ops.gpu import embedding_gather, linear

# From a weight's name in a state dict, and its form, to its values.
Values = Callable[[str, Weight], Tensor]
LAYERS: dict[type[Part], type[Layer]] = {}


class Layer(SplitLayer):
    """A subclass also inherits the part that it stands for."""

    part: ClassVar[type[Part]]

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__ and issubclass(part := cls.__bases__[-1], Part):
            cls.part, LAYERS[part] = part, cls

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.part.forward(self, *args, **kwargs)

    def take_over(self, part: Part, values: Values, path: str = "") -> None:
        """Copies the part's attributes, with layers for parts and parameters for weights."""
        self.setting_names = tuple(part.settings())
        for name, value in vars(part).items():
            if name in part.weights:
                tensor = values(path + name, part.weights[name])
                value = EagerParamBase(tensor.shape, tensor.dtype, trainable=False)
                tensor._share_underline_tensor_to(value)
            elif isinstance(value, list):
                value = nn.LayerList(
                    _layer_of(each, values, f"{path}{name}.{i}.") for i, each in enumerate(value)
                )
            elif isinstance(value, Part):
                value = _layer_of(value, values, f"{path}{name}.")
            if name != "device":  # a layer is wherever its parameters are
                setattr(self, name, value)
        for name, weight in part.weights.items():
            if share := _share_of(weight):
                self.hold(name, share, collectives.size())


def _share_of(weight: Weight) -> Share | None:
    """None for a weight that this rank holds whole."""
    share = Share(weight.shape, weight.axis, tuple(weight.spans or ()))
    return None if not share.spans or share.is_whole else share


def _layer_of(part: Part, values: Values, path: str) -> nn.Layer:
    if isinstance(part, nn.Layer):  # a branch of the user's own
        return part
    layer = object.__new__(LAYERS[type(part)])
    nn.Layer.__init__(layer)
    layer.take_over(part, values, path)
    return layer


def first_values(config: TransformerConfig, name: str, weight: Weight) -> Tensor:
    """Every rank draws the whole of a weight, to keep its generator in step with the others.

    All take the first rank's draw, since their seeds may differ and some values are on several.
    """
    place, shape = find("cpu" if config.use_cpu_initialization else None).place, list(weight.shape)
    kind, first, second, then = weight.start
    # In float32, since Paddle 2 draws no 16-bit numbers on the CPU.
    if not (is_drawn := kind != "constant" and config.perform_initialization):
        values = paddle._C_ops.full(shape, first * (kind == "constant"), paddle.float32, place)
    elif kind == "normal":
        values = paddle._C_ops.gaussian(shape, first, second, 0, paddle.float32, place)
    else:
        values = paddle._C_ops.uniform(shape, paddle.float32, first, second, 0, place)
        values = then(values) if then else values
    if config.tensor_model_parallel_size > 1 and is_drawn:
        sent = collectives.broadcast(values._copy_to(collectives.place(), True), 0)
        values = sent._copy_to(place, True)
    if share := _share_of(weight):
        values = values.index_select(paddle.to_tensor(share.indices(), place=place), share.axis)
    return values.astype(weight.dtype)


class _Product(Layer):
    """On the CPU the product is ours, which gives a row the same bits in any batch. A GPU, a
    gradient and a traced program get Paddle's."""

    def multiply(self, x: Tensor) -> Tensor:
        weight, by_output = self.weight, self.weights["weight"].output_axis == 0
        needs_gradient = paddle.is_grad_enabled() and not (x.stop_gradient and weight.stop_gradient)
        self._refuse_if_split(needs_gradient)
        is_plain = paddle.in_dynamic_mode() and not needs_gradient
        if not (is_plain and weight.place.is_cpu_place() and weight.dtype == paddle.float32):
            return paddle.matmul(x, weight, transpose_y=by_output)
        rows = x if x.ndim == 2 else x.reshape([-1, x.shape[-1]])
        product = linear(rows, weight, transposed=by_output)
        return product if x.ndim == 2 else product.reshape([*x.shape[:-1], product.shape[1]])

    def look_up(self, ids: Tensor) -> Tensor:
        self._refuse_if_split(paddle.is_grad_enabled() and not self.weight.stop_gradient)
        return embedding_gather(ids, self.weight, self.first_id)

    def _refuse_if_split(self, needs_gradient: bool) -> None:
        if needs_gradient and self.ranks.size > 1:
            raise NotImplementedError("a layer that is split over ranks has no gradient")


class Branch(Layer):
    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__()
        part = self.part(config, layer_number)  # type: ignore[call-arg]
        self.take_over(part, functools.partial(first_values, config))


class Linear(_Product, network.Linear): ...


class Table(_Product, network.Table): ...


class Stack(Layer, network.Stack):
    def stored(self) -> Tensor:
        return self.weight


class ResidualNorm(Layer, network.ResidualNorm): ...


class HeadNorm(Layer, network.HeadNorm): ...


class CausalConv(Layer, network.CausalConv): ...


class GatedNorm(Layer, network.GatedNorm): ...


class SelfAttention(Branch, network.SelfAttention): ...


class MLP(Branch, network.MLP): ...


class MixtureOfExperts(Branch, network.MixtureOfExperts): ...


class MambaMixer(Branch, network.MambaMixer): ...


class GatedDeltaNet(Branch, network.GatedDeltaNet): ...


class Embedding(Layer, network.Embedding): ...


class DecoderLayer(Layer, network.DecoderLayer): ...


class Decoder(Layer, network.Decoder): ...
