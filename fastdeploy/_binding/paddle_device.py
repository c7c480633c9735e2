"""Making tensors where a model or an input lives, which need not be Paddle's current device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray

from .dispatch import Tensor

_Tensor, _CPU = paddle.base.core.eager.Tensor, paddle.CPUPlace()


def device_of(tensor: Tensor) -> str:
    place = tensor.place
    return f"gpu:{place.gpu_device_id()}" if place.is_gpu_place() else "cpu"


def wrap(array: NDArray[Any]) -> Tensor:
    """A CPU tensor on the array's own memory, or on a copy if that is not contiguous."""
    # Paddle takes uint16 to mean bfloat16.
    array = np.ascontiguousarray(
        array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
    )
    return _Tensor(value=array, place=_CPU, zero_copy=True)


@contextlib.contextmanager
def on_device(device: str) -> Iterator[None]:
    before = paddle.get_device()
    if device == before:
        yield
        return
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


def require_gpu() -> None:
    if not paddle.is_compiled_with_cuda():
        raise RuntimeError("there is no GPU to use: this Paddle was built without CUDA")
    if paddle.device.cuda.device_count() == 0:
        raise RuntimeError("there is no GPU to use: Paddle sees no CUDA device or driver")
