"""A matrix in the layout that the CPU's product reads fastest: see csrc/ops/linear/linear.h."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..devices import on_huge_pages

WIDTH = 32


def narrowest_dtype(values: NDArray[Any]) -> np.dtype[Any]:
    """One of 16 bits if that changes no value, and else float32."""
    if values.itemsize == 2:
        return values.dtype
    with np.errstate(over="ignore"):
        for dtype in ml_dtypes.bfloat16, np.float16:
            # The first row nearly always settles it.
            if all(np.array_equal(x.astype(dtype), x) for x in (values[:1], values)):
                return np.dtype(dtype)
    return np.dtype(np.float32)


def to_panels(by_output: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """From [..., outputs, inputs]. The default dtype is the narrowest."""
    *stack, outputs, inputs = by_output.shape
    dtype = np.dtype(dtype or narrowest_dtype(by_output))
    panels = on_huge_pages([*stack, math.ceil(outputs / WIDTH), inputs, WIDTH], dtype)
    # NumPy moves integers faster than it does ml_dtypes' floats.
    bits = f"u{dtype.itemsize}"
    whole, rest = divmod(outputs, WIDTH)
    for at in np.ndindex(*stack):
        source, target = by_output[at].astype(dtype, copy=False).view(bits), panels[at].view(bits)
        target[:whole] = source[: whole * WIDTH].reshape(whole, WIDTH, inputs).transpose(0, 2, 1)
        target[whole:, :, :rest] = source[whole * WIDTH :].T
    return panels


def from_panels(panels: NDArray[Any], outputs: int) -> NDArray[Any]:
    *stack, _, inputs, _ = panels.shape
    rows = panels.view(f"u{panels.itemsize}").swapaxes(-1, -2).reshape(*stack, -1, inputs)
    return rows[..., :outputs, :].view(panels.dtype)
