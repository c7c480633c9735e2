"""References for `fastdeploy.ops.gpu._layers`."""

import math

import numpy as np

from fastdeploy.reference._types import Array


def activate(x: Array, activation: str, *, gated: bool = False) -> Array:
    wide = x.astype(np.float64)
    a, linear = np.split(wide, 2, axis=1) if gated else (wide, np.ones_like(wide))
    with np.errstate(all="ignore"):
        activated = {
            "gelu": a / 2 * np.vectorize(math.erfc, [np.float64])(-a / math.sqrt(2)),
            "gelu_tanh": a / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))),
            "silu": a / (1 + np.exp(-a)),
            "relu": np.maximum(a, 0),
            "squared_relu": np.maximum(a, 0) ** 2,
        }
        return (activated[activation] * linear).astype(x.dtype)


def rotate(x: Array, cos: Array, sin: Array, num_heads: int) -> None:
    real, imaginary = np.split(x[:, :num_heads].astype(np.float64), 2, axis=2)
    turned = (real + 1j * imaginary) * (cos + 1j * sin.astype(np.float64))[:, None]
    x[:, :num_heads] = np.concatenate([turned.real, turned.imag], axis=2)
