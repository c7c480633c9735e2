"""Making tensors where a model or an input lives, which need not be Paddle's current device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray

from .dispatch import Tensor


def empty(shape: Sequence[int], dtype: Any, place: Any) -> Tensor:
    """Paddle's own takes the current device, which is the whole process's and not ours to set."""
    return paddle._C_ops.empty(list(shape), dtype, place)


def wrap(array: NDArray[Any]) -> Tensor:
    """A CPU tensor on the array's own memory, or on a copy if that is not contiguous."""
    # Paddle takes uint16 to mean bfloat16.
    array = np.ascontiguousarray(
        array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
    )
    # Paddle's Tensor constructor, and so `to_tensor`, leaks memory at each call.
    tensor = empty([0], paddle.float32, paddle.CPUPlace())
    tensor.get_tensor().set(array, paddle.CPUPlace(), True)
    return tensor


def require_gpu(number: int = 0) -> None:
    if not paddle.is_compiled_with_cuda():
        raise RuntimeError("there is no GPU to use: this Paddle was built without CUDA")
    if number >= (count := paddle.device.cuda.device_count()):
        seen = f"only {count}" if count else "no CUDA device or driver"
        raise RuntimeError(f"there is no GPU to use: Paddle sees {seen}")
