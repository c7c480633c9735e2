"""Weights of 4 and 8 bits."""

from __future__ import annotations

from ..._binding import Tensor, call
from ..._quantized_weight import QuantizedWeight


def quantize_weight(
    weight: Tensor, bits: int = 4, group_size: int = 32, *, transposed: bool = False
) -> QuantizedWeight:
    """Rounds a matrix for `quantized_linear`. The result has the same bits on every device.

    Args:
        weight: [K, N] floats, as for `linear`. A NaN or an infinity is a ValueError, so on a GPU
            the call waits for its result.
        bits: 4 or 8.
        group_size: The inputs that share a scale of 16 bits. It is a multiple of 32, and need not
            divide K.
        transposed: `weight` is [N, K], as in `torch.nn.Linear` or an embedding table.

    Example:
        >>> import numpy as np
        >>> packed = quantize_weight(np.ones((64, 32), np.float16), bits=4)
        >>> packed.words.nbytes, packed.scales.nbytes
        (1024, 128)
    """
    words, scales = call("quantize_weight", weight, bits, group_size, transposed)
    inputs, outputs = map(int, weight.shape[::-1] if transposed else weight.shape)
    return QuantizedWeight(words, scales, None, None, inputs, outputs, group_size)


def quantized_linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """`x @ weight`, summed in float32. A row's bits do not depend on the other rows.

    The CPU first rounds each 32 inputs of a row to int8, with a scale of their own. A GPU does not.
    It has no gradient.

    Args:
        x: [T, K] floats.

    Returns:
        [T, N] in the dtype of `x`.

    Example:
        >>> import numpy as np
        >>> packed = quantize_weight(np.float32([[8, 1], [-2, 4]]), bits=4)
        >>> quantized_linear(np.float32([[127, 10]]), packed).tolist()
        [[996.0, 167.0]]
    """
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(
            f"quantized_linear: weight must be a QuantizedWeight, got {type(weight).__name__}"
        )
    return call("quantized_linear", x, *weight)[0]
