"""Fixed factors on the sections of a fused projection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .._binding import Tensor
from ..devices import Device
from ..ops.gpu.for_layers import gate
from ._matrices import Projection, with_bias


@dataclass
class Multipliers:
    """They are not multiplied into the weights, which would then no longer fit 16 bits."""

    factors: Sequence[float]
    spans: Sequence[range]  # this rank's columns of each section
    _by_device: dict[Device, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def __call__(self, projection: Projection, device: Device) -> Projection:
        if all(factor == 1 for factor in self.factors):
            return projection
        if device not in self._by_device:
            row = np.repeat(self.factors, [len(span) for span in self.spans])
            self._by_device[device] = device.upload(row[None].astype(np.float32))
        return gate(with_bias(projection), self._by_device[device], "linear"), None
