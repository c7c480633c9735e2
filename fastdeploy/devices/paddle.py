"""Paddle."""

from __future__ import annotations

from .._binding import paddle_import as _paddle_import  # noqa: F401

# isort: split
import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle.base.core import AmpLevel
from paddle.base.framework import _dygraph_tracer

from .._binding import Tensor, paddle_device, paddle_ops
from ._device import Device


class PaddleDevice(Device):
    runtime = paddle_ops.runtime

    @property
    def place(self) -> Any:
        return paddle.CUDAPlace(self.gpu) if self.is_gpu else paddle.CPUPlace()

    def wrap(self, array: NDArray[Any]) -> Tensor:
        return paddle_device.wrap(array)

    def view(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.view(dtype)

    def random_seed(self) -> int:
        high, low = paddle.randint(0, 2**31 - 1, [2]).tolist()
        return high << 31 | low

    def generator_state(self) -> bytes:
        return pickle.dumps(paddle.get_rng_state("cpu"))

    def reseed(self, seed: int) -> None:
        paddle.seed(seed)

    def empty_on_gpu(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle_device.empty(shape, getattr(paddle, dtype), self.place)

    def multiply_on_gpu(self, x: Tensor, by_output: Tensor) -> Tensor:
        with without_auto_cast():
            return paddle.matmul(x, by_output, transpose_y=True)

    def release_spare_memory(self) -> None:
        paddle.device.cuda.empty_cache()


def find(name: str | None) -> PaddleDevice:
    current = paddle.get_device()
    kind, _, number = (current if name is None or current.startswith(name) else name).partition(":")
    if kind == "cpu":
        return PaddleDevice()
    paddle_device.require_gpu(int(number or 0))
    return PaddleDevice(int(number or 0))


def device_of(tensor: Tensor) -> PaddleDevice:
    return PaddleDevice(tensor.place.gpu_device_id() if tensor.place.is_gpu_place() else None)


def without_auto_cast() -> AbstractContextManager[object]:
    """On a GPU, auto_cast would give 16-bit products to kernels whose weights are float32."""
    # Paddle's own guard rebuilds its lists of ops each time, which would slow every step.
    tracer = _dygraph_tracer()
    if tracer is None or tracer._amp_level == AmpLevel.O0:
        return nullcontext()
    return paddle.amp.auto_cast(enable=False)
