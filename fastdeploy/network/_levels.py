"""Between a quantized matrix's plain integers and our layout: see csrc/ops/quantized/weight.h."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ops.gpu import QuantizedWeight
from ._panels import WIDTH, from_panels

BLOCK = 32


@dataclass(frozen=True)
class Levels:
    """Weight [n, k] is `(levels[n, k] - zeros[n, g]) * scales[n, g]`, for `g = groups[k]`.

    In a stack of matrices, each array has one more axis in front.
    """

    bits: int
    levels: NDArray[np.uint8]
    scales: NDArray[Any]
    zeros: NDArray[Any] | None  # None is 2^(bits - 1)
    groups: NDArray[Any]

    def values(self) -> NDArray[np.float32]:
        def spread(per_group: NDArray[Any]) -> NDArray[np.float32]:
            return np.take_along_axis(per_group.astype(np.float32), self.groups[..., None, :], -1)

        zeros = np.float32(2 ** (self.bits - 1)) if self.zeros is None else spread(self.zeros)
        return (self.levels - zeros) * spread(self.scales)

    @classmethod
    def unpack(cls, weight: QuantizedWeight) -> Levels:
        """`weight` is of NumPy's arrays."""
        words, inputs, outputs = weight.words, weight.in_features, weight.out_features
        by_word = from_panels(words.reshape(*words.shape[:-3], -1, WIDTH), outputs)
        fields = np.ascontiguousarray(by_word)[..., None].view(np.uint8)
        if weight.bits == 4:
            fields = np.concatenate([fields & 15, fields >> 4], -1)
        levels = fields.reshape(*by_word.shape[:-1], -1)
        if weight.order is None:
            places = np.broadcast_to(np.arange(inputs), (*words.shape[:-4], inputs))
            levels = levels[..., :inputs]
        else:
            places = np.argsort(weight.order)[..., -inputs:]  # the spare places are -1
            levels = np.take_along_axis(levels, places[..., None, :], -1)
        zeros = None if weight.zeros is None else from_panels(weight.zeros, outputs)
        scales = from_panels(weight.scales, outputs)
        return cls(weight.bits, levels, scales, zeros, places // weight.group_size)
