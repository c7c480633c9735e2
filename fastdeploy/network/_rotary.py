"""Rotary positions: the angle by which each pair of a head's channels turns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._binding import Tensor
from .._checks import check_choice, check_real
from ..devices import Device
from ..ops.gpu.for_layers import rotary_angles

SCALING_KEYS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


class Rotary:
    """Not a layer, so that casting a model to 16 bits leaves the frequencies in float32."""

    def __init__(self, head_dim: int, base: float, scaling: Mapping[str, Any] | None) -> None:
        check_real("rotary_base", base, 1, math.inf)
        if head_dim % 2:
            raise ValueError(f"rotary positions need an even head size, got {head_dim}")
        # Checkpoints were trained on frequencies rounded in just this way.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        frequencies = np.reciprocal((base ** exponents.astype(np.float64)).astype(np.float32))
        self._frequencies = _scaled(frequencies, **scaling) if scaling else frequencies
        self._by_device: dict[Device, Tensor] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rotary) and np.array_equal(self._frequencies, other._frequencies)

    def __call__(self, positions: Tensor, device: Device) -> tuple[Tensor, Tensor]:
        """Cosines and sines, float32 [T, head_dim / 2]."""
        if device not in self._by_device:
            self._by_device[device] = device.upload(self._frequencies)
        cos, sin = rotary_angles(positions, self._by_device[device])
        return cos, sin


def _scaled(
    frequencies: NDArray[np.float32], rope_type: str | None = None, **options: float
) -> NDArray[np.float32]:
    check_choice("rope_type", rope_type, SCALING_KEYS)
    if options.keys() != (wanted := SCALING_KEYS[str(rope_type)]):
        raise ValueError(f"{rope_type} rope scaling takes {sorted(wanted)}, got {sorted(options)}")
    for name, value in options.items():
        check_real(name, value, 1e-6, math.inf)
    slowed = frequencies / options["factor"]
    if rope_type == "linear":
        return slowed.astype(np.float32)
    # A pair that turns many times over the original context keeps its speed.
    turns = options["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, [options["low_freq_factor"], options["high_freq_factor"]], [0, 1])
    return (kept * frequencies + (1 - kept) * slowed).astype(np.float32)
