"""The reference for `fastdeploy.ops.gpu.matrices`. Its result is float64."""

import numpy as np

from ._types import Array


def linear(x: Array, weight: Array, *, transposed: bool = False) -> Array:
    return x.astype(np.float64) @ (weight.T if transposed else weight).astype(np.float64)
