"""The references for `fastdeploy.ops.gpu.quantized`. Their real results are float64."""

import ml_dtypes
import numpy as np

from .._quantized_weight import QuantizedWeight
from ._types import Array


def _shifts(bits: int) -> Array:
    """Of each level in a word, in the order of their places."""
    return np.array([0, 8, 16, 24] if bits == 8 else [0, 8, 16, 24, 4, 12, 20, 28], np.uint32)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return np.pad(matrix, [(0, -len(matrix) % rows), (0, -matrix.shape[1] % columns)])


def _quantize_group(group: Array, bits: int) -> tuple[Array, Array]:
    """Levels and scales for [places, outputs]. Each step is in float32, as in the kernels."""
    middle = 2 ** (bits - 1)
    peaks = np.take_along_axis(group, np.abs(group).argmax(0)[None], 0)[0] + np.float32(0)
    trials = []
    for quarters in 0, -4, -3, -2, -1, 1, 2, 3:
        scales = (peaks / -(middle + quarters / 4)).astype(ml_dtypes.bfloat16).astype(np.float32)
        steps = group * np.where(np.abs(scales) >= 2.0**-126, 1 / scales, 0).astype(np.float32)
        levels = np.rint(np.clip(steps, -middle, middle - 1))
        errors = np.cumsum((levels - steps) ** 2, 0)[-1] * (scales / peaks) ** 2
        trials.append((levels + middle, scales + np.float32(0), errors))
    all_levels, all_scales, all_errors = map(np.array, zip(*trials, strict=True))
    best, outputs = all_errors.argmin(0), np.arange(group.shape[1])
    return all_levels[best, :, outputs].T, all_scales[best, outputs]


def quantize_weight(
    weight: Array, bits: int = 4, group_size: int = 32, *, transposed: bool = False
) -> QuantizedWeight:
    weight = (weight.T if transposed else weight).astype(np.float32)
    (inputs, outputs), padded = weight.shape, _padded(weight, 32, 32)
    groups = [padded[at : at + group_size] for at in range(0, len(padded), group_size)]
    with np.errstate(all="ignore"):
        levels, scales = zip(*(_quantize_group(each, bits) for each in groups), strict=True)
    panels = padded.shape[1] // 32
    fields = np.concatenate(levels).astype(np.uint32).reshape(-1, bits, 32 // bits, panels, 32)
    words = np.bitwise_or.reduce(fields << _shifts(bits)[:, None, None], 2).transpose(2, 0, 1, 3)
    by_panel = np.reshape(scales, (-1, panels, 32)).swapaxes(0, 1).astype(ml_dtypes.bfloat16)
    return QuantizedWeight(
        words.copy().view(np.int32), by_panel.copy(), None, None, inputs, outputs, group_size
    )


def _by_place(weight: QuantizedWeight) -> tuple[Array, Array]:
    """The values, [places, N], and whether each place holds each input, [places, K]."""

    def spread(per_group: Array) -> Array:
        flat = per_group.astype(np.float64).swapaxes(0, 1).reshape(per_group.shape[1], -1)
        return flat[np.arange(len(levels)) // weight.group_size]

    bits = weight.bits
    words = weight.words.astype(np.uint32).transpose(1, 2, 0, 3)[:, :, None]
    levels = (words >> _shifts(bits)[:, None, None] & (2**bits - 1)).reshape(32 * len(words), -1)
    zeros = 2.0 ** (bits - 1) if weight.zeros is None else spread(weight.zeros)
    values = ((levels - zeros) * spread(weight.scales))[:, : weight.out_features]
    order = np.arange(len(levels)) if weight.order is None else weight.order
    return values, order[:, None] == np.arange(weight.in_features)


def dequantize_weight(weight: QuantizedWeight) -> Array:
    """The [K, N] matrix that `weight` stands for."""
    values, holds = _by_place(weight)
    return holds.T @ values


def quantized_linear(x: Array, weight: QuantizedWeight, *, round_x: bool = True) -> Array:
    """With `round_x` it is the CPU's product, and without it a GPU's."""
    values, holds = _by_place(weight)
    placed = np.where(holds.any(1), x.astype(np.float32)[:, holds.argmax(1)], np.float32(0))
    if not round_x:
        return placed @ values
    blocks = placed.reshape(len(x), len(values) // 32, 32)
    sizes = np.abs(blocks).max(2, keepdims=True)
    with np.errstate(all="ignore"):
        integers = np.rint(blocks * np.where(sizes >= 2.0**-120, 127 / sizes, np.float32(0)))
        return (integers.astype(np.float64) * (sizes / 127)).reshape(placed.shape) @ values
