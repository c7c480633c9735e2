"""NumPy, which has only the CPU, and is the quickest to start."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._binding import Tensor, dlpack
from .._binding.frameworks import FRAMEWORKS, NUM_SEEDS
from ._device import Device


class NumPyDevice(Device):
    runtime = dlpack.Binding(FRAMEWORKS["numpy"]())

    def wrap(self, array: NDArray[Any]) -> Tensor:
        return array

    def view(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.view(dtype)

    def random_seed(self) -> int:
        return int(np.random.randint(NUM_SEEDS, dtype=np.int64))

    def generator_state(self) -> bytes:
        return pickle.dumps(np.random.get_state())

    def reseed(self, seed: int) -> None:
        np.random.seed(seed)


def find(name: str | None) -> Device:
    if name not in (None, "cpu"):
        raise ValueError("the framework 'numpy' has no GPU: use 'torch' or 'paddle'")
    return NumPyDevice()
