"""Keeps a Paddle model, which its user may change, in step with the fixed one that `LLM` runs.

The fixed model is a copy, so a step never sees a half-made change, and what it has cached stays
right for as long as the copy is used. The layers watch nothing: they are compared by checksum.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from paddle import nn

from .._binding import Tensor
from .._binding.paddle_ops import is_unshared
from ..devices import dtype_of
from ..devices.paddle import device_of
from ..distributed.shares import RECORD
from ..network import Model, Part, Weight, prepared
from ..ops.gpu.for_layers import row_checksums
from ._language_model import LanguageModel
from ._layers import LAYERS
from ._pretrained import with_layers


class Mirror:
    """It starts from a user's Paddle model, or from a fixed one, for which it builds the layers.

    While nobody holds the layers, their parameters give up their memory.
    """

    def __init__(self, model: Model) -> None:
        self._fixed: Model | None = None
        self._state: list[Any] = []  # of the layers, when `_fixed` was equal to them
        self._arrays: dict[Any, Any] = {}  # those of `_fixed`, by `_identify` of their parameters
        self._is_emptied = False
        if isinstance(model, LanguageModel):
            self._layers = model
            return
        arrays = model.arrays()
        self._layers = with_layers(model, model.device, lambda name: arrays[name]())
        self._fixed, self._state = model, _state_of(self._layers)
        held = {name: getattr(part, leaf) for name, part, leaf, _ in model.named_weights()}
        self._arrays = {
            key: held[f"{path}.{leaf}"]
            for path, _, _, keys in self._state
            for leaf, key in keys.items()
        }

    def lend(self) -> LanguageModel:
        if self._is_emptied and self._fixed:
            device, arrays = self._fixed.device, self._fixed.arrays()
            for name, parameter in self._layers.named_parameters():
                values = device.upload(arrays[name](), dtype_of(parameter))
                values._share_underline_tensor_to(parameter)
            self._is_emptied = False
        return self._layers

    @property
    def is_lent(self) -> bool:
        return not self._is_emptied

    def runnable(self) -> Model:
        """A fixed model that equals the layers, and is the same object for as long as they stay
        the same. If they run code of the user's, it is the layers themselves."""
        if self.is_lent:
            self._layers.check_dtype()
            if not _is_stock(self._layers):
                return self._layers
            if (state := _state_of(self._layers)) != self._state:
                self._copy(state)
            if not self._is_held():
                self._is_emptied = True
                for parameter in self._layers.parameters():
                    parameter._clear_data()
        assert self._fixed
        return self._fixed

    def _copy(self, state: list[Any]) -> None:
        """Only the weights that have changed are prepared again."""
        device, arrays = self._layers.device, {}
        described = {path: (settings, keys) for path, _, settings, keys in state}

        def part_of(layer: nn.Layer, path: str) -> Any:
            prefix = path and f"{path}."
            children = {k: part_of(v, prefix + k) for k, v in _sub_layers(layer)}
            if isinstance(layer, nn.LayerList):
                return list(children.values())
            part, (settings, keys) = object.__new__(layer.part), described[path]
            vars(part).update(settings | children, weights={})
            for leaf, key in keys.items():
                tensor, axis = layer._parameters[leaf], _output_axis(layer, leaf)
                part.weights[leaf] = Weight(tuple(tensor.shape), dtype_of(tensor), output_axis=axis)
                if key not in self._arrays and key not in arrays:
                    values = device.download(tensor.contiguous())
                    arrays[key] = prepared(values, part.weights[leaf], device, self._layers.config)
                setattr(part, leaf, arrays.setdefault(key, self._arrays.get(key)))
            return part

        fixed = part_of(self._layers, "")
        fixed.device = device
        self._fixed, self._state, self._arrays = fixed, state, arrays

    def _is_held(self) -> bool:
        """Whether anyone else has a layer, a parameter or a view of one."""
        places = [(vars(self), "_layers")]
        places += [
            (each._sub_layers, k) for _, each in _walk(self._layers) for k, _ in _sub_layers(each)
        ]
        alone = _references({"": nn.Layer()}, "")
        return any(_references(*place) > alone for place in places) or not all(
            layer._parameters[leaf] is None or is_unshared(layer._parameters, leaf)
            for _, layer in _walk(self._layers)
            for leaf in layer._parameters
        )


def _references(holder: dict[str, Any], key: str) -> int:
    return sys.getrefcount(holder[key])


def _sub_layers(layer: nn.Layer) -> Iterator[tuple[str, Any]]:
    return ((name, child) for name, child in layer._sub_layers.items() if child is not None)


def _walk(layer: nn.Layer, path: str = "") -> Iterator[tuple[str, nn.Layer]]:
    """Unlike Paddle's own walk, it visits a layer at each place where it is used."""
    yield path, layer
    for name, child in _sub_layers(layer):
        yield from _walk(child, f"{path}.{name}" if path else name)


def _is_stock(model: LanguageModel) -> bool:
    """The model's own `forward` and hooks do not count, since a step starts below them."""
    kinds = {nn.LayerList, *LAYERS.values()}
    return not model._parameters and all(
        type(layer) in kinds
        and not (layer._forward_pre_hooks or layer._forward_post_hooks)
        and all(name.endswith(RECORD) for name in layer._buffers)
        and "forward" not in vars(layer).keys() | vars(type(layer))
        for path, layer in _walk(model)
        if path
    )


def _state_of(model: LanguageModel) -> list[Any]:
    """For each layer: its path, its kind, its settings, and what identifies its parameters."""
    return [
        (
            path,
            layer.part,
            {
                name: vars(layer).get(name)
                for name in (*layer.setting_names, *layer._parameters, *layer._sub_layers)
            },
            {
                leaf: _identify(tensor, _output_axis(layer, leaf))
                for leaf, tensor in layer._parameters.items()
                if tensor is not None
            },
        )
        for path, layer in _walk(model)
        if not isinstance(layer, nn.LayerList)
    ]


def _output_axis(layer: Part, leaf: str) -> int | None:
    return layer.weights[leaf].output_axis if leaf in layer.weights else None


def _identify(tensor: Tensor, output_axis: int | None) -> tuple[Any, ...]:
    device, rows = device_of(tensor), tensor.detach()
    sums = row_checksums(rows if rows.ndim == 2 else rows.reshape([-1, rows.shape[-1]]))
    return device, dtype_of(tensor), *tensor.shape, output_axis, device.download(sums).tobytes()
