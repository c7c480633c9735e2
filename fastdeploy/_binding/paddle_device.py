"""Making tensors where a model or an input lives, which need not be Paddle's current device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import paddle

from .dispatch import Tensor


def device_of(tensor: Tensor) -> str:
    place = tensor.place
    return f"gpu:{place.gpu_device_id()}" if place.is_gpu_place() else "cpu"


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
