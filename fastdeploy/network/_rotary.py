"""Rotary positions: the angle by which each pair of a head's channels turns."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._binding import Tensor
from .._checks import check_choice, check_int, check_real
from ..devices import Device
from ..ops.gpu import embedding_gather
from ..ops.gpu.for_layers import rescale, rotary_angles
from ._step import Step

Floats: TypeAlias = NDArray[np.floating[Any]]
# New frequencies, and what the cosines and sines are multiplied by.
Scaled: TypeAlias = tuple[Floats, float]
_MOST_TABLED_POSITIONS = 1 << 20


class Rotary:
    """Not a layer, so that casting a model to 16 bits leaves the frequencies in float32."""

    def __init__(self, width: int, base: float, scaling: Mapping[str, Any] | None) -> None:
        check_real("rotary_base", base, 1, math.inf)
        if width % 2 or not width:
            raise ValueError(f"rotary positions need an even head size, got {width}")
        # Checkpoints were trained on frequencies rounded in just this way.
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        plain = np.reciprocal((base ** exponents.astype(np.float64)).astype(np.float32))
        frequencies, self._gain = _scaled(plain, base, **scaling) if scaling else (plain, 1.0)
        self._frequencies = frequencies.astype(np.float32)
        self._by_device: dict[Device, Any] = {}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Rotary)
            and self._gain == other._gain
            and np.array_equal(self._frequencies, other._frequencies)
        )

    def __call__(self, step: Step) -> tuple[Tensor, Tensor]:
        """Cosines and sines, float32 [T, width / 2]."""
        if (device := step.device) not in self._by_device:
            self._by_device[device] = device.upload(self._frequencies)
        return self._angles(step.positions, self._by_device[device])

    def _angles(self, positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = rotary_angles(positions, frequencies)
        if self._gain == 1:
            return cos, sin
        return rescale(cos, None, self._gain), rescale(sin, None, self._gain)


class LongRotary(Rotary):
    """LongRoPE has one set of frequencies for short sequences and another for long ones, and a step
    may hold both. So a token's angles come from a table: the short rows, and then the long ones."""

    def __init__(
        self, width: int, base: float, scaling: Mapping[str, Any] | None, short: int, long: int
    ) -> None:
        super().__init__(width, base, scaling)
        check_int("original_max_position_embeddings", short, 1, _MOST_TABLED_POSITIONS)
        check_int("with LongRoPE, max_sequence_length", long, 1, _MOST_TABLED_POSITIONS)
        self._lengths = short, long

    def __call__(self, step: Step) -> tuple[Tensor, Tensor]:
        if (device := step.device) not in self._by_device:
            forms = map(self._angles, map(np.arange, self._lengths), self._frequencies)
            tables = map(np.concatenate, zip(*forms, strict=True))
            self._by_device[device] = list(map(device.upload, tables))
        cos, sin = (embedding_gather(step.rotary_rows, table) for table in self._by_device[device])
        return cos, sin


def _scaled(
    frequencies: Floats, base: float, rope_type: str | None = None, **options: Any
) -> Scaled:
    check_choice("rope_type", rope_type, SCALING_KEYS)
    keys = SCALING_KEYS[str(rope_type)]
    if not {name for name in keys if keys[name]} <= options.keys() <= keys.keys():
        raise ValueError(f"{rope_type} rope scaling takes {sorted(keys)}, got {sorted(options)}")
    for name, value in options.items():
        for number in value if isinstance(value, list | tuple) else [value]:
            if name != "truncate":
                check_real(name, number, 0 if name.startswith("mscale") else 1e-6, math.inf)
    return _SCALINGS[str(rope_type)](frequencies, base, **options)


def _linear(frequencies: Floats, base: float, *, factor: float) -> Scaled:
    return frequencies / factor, 1.0


def _llama3(
    frequencies: Floats,
    base: float,
    *,
    factor: float,
    low_freq_factor: float,
    high_freq_factor: float,
    original_max_position_embeddings: int,
) -> Scaled:
    """A pair that turns many times over the original context keeps its speed."""
    turns = original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = np.interp(turns, [low_freq_factor, high_freq_factor], [0, 1])
    return kept * frequencies + (1 - kept) * (frequencies / factor), 1.0


def _yarn(
    frequencies: Floats,
    base: float,
    *,
    factor: float,
    original_max_position_embeddings: int,
    beta_fast: float = 32,
    beta_slow: float = 1,
    truncate: bool = True,
    attention_factor: float | None = None,
    mscale: float = 0,
    mscale_all_dim: float = 0,
) -> Scaled:
    """As `_llama3`, but the blend is even from pair to pair, and attention is sharpened."""
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original_max_position_embeddings / (2 * math.pi * times), base)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    is_ratio = mscale and mscale_all_dim
    gain = sharpening(mscale) / sharpening(mscale_all_dim) if is_ratio else sharpening(1)
    return frequencies * (1 - slowed + slowed / factor), attention_factor or gain


def _longrope(
    frequencies: Floats,
    base: float,
    *,
    factor: float,
    original_max_position_embeddings: int,
    short_factor: Sequence[float],
    long_factor: Sequence[float],
    attention_factor: float | None = None,
) -> Scaled:
    for name, factors in ("short_factor", short_factor), ("long_factor", long_factor):
        if np.shape(factors) != frequencies.shape:
            raise ValueError(f"{name} must have {len(frequencies)} numbers, one for each pair")
    gain = math.sqrt(1 + math.log(max(factor, 1), max(original_max_position_embeddings, 2)))
    return frequencies / np.array([short_factor, long_factor]), attention_factor or gain


_SCALINGS: Mapping[str, Callable[..., Scaled]] = {
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
# For each `rope_type`: its options, and whether each is needed.
SCALING_KEYS = {
    kind: {
        name: each.default is each.empty
        for name, each in inspect.signature(scale).parameters.items()
        if each.kind == each.KEYWORD_ONLY
    }
    for kind, scale in _SCALINGS.items()
}
