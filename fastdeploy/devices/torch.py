"""PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from .._binding import Tensor, torch_ops
from .._binding.frameworks import NUM_SEEDS
from ._device import Device


class TorchDevice(Device):
    runtime = torch_ops.runtime
    out_of_memory = MemoryError, torch.cuda.OutOfMemoryError

    def wrap(self, array: NDArray[Any]) -> Tensor:
        # By way of integers, since PyTorch does not know NumPy's bfloat16.
        return self.view(torch.from_numpy(array.view(f"i{array.itemsize}")), array.dtype.name)

    def view(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.view(getattr(torch, dtype))

    def random_seed(self) -> int:
        return torch.randint(NUM_SEEDS, (), device="cpu").item()

    def generator_state(self) -> bytes:
        return torch.get_rng_state().numpy().tobytes()

    def reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def empty_on_gpu(self, shape: Sequence[int], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=f"cuda:{self.gpu}")

    def multiply_on_gpu(self, x: Tensor, by_output: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):  # the next op expects the dtype of `x`
            return torch.nn.functional.linear(x, by_output)

    def release_spare_memory(self) -> None:
        torch.cuda.empty_cache()


def find(name: str | None) -> Device:
    device = torch.device(name.replace("gpu", "cuda")) if name else torch.get_default_device()
    if device.type == "cpu":
        return TorchDevice()
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(
            f"there is no CUDA device {device}: PyTorch sees {torch.cuda.device_count()}"
        )
    return TorchDevice(torch.cuda.current_device() if device.index is None else device.index)
