"""What a model needs of a framework. All arithmetic but a GPU's large products is in our ops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray

from .._binding import Tensor, dlpack
from ._pages import mapped


@dataclass(frozen=True)
class Device(ABC):
    """A framework's CPU, or its GPU number `gpu`."""

    gpu: int | None = None

    runtime: ClassVar[Any]  # its binding's: see csrc/bindings/runtime.cc
    out_of_memory: ClassVar[tuple[type[Exception], ...]] = (MemoryError,)

    @abstractmethod
    def wrap(self, array: NDArray[Any]) -> Tensor:
        """A CPU tensor on the array's own memory."""

    @abstractmethod
    def view(self, tensor: Tensor, dtype: str) -> Tensor:
        """The same memory, as another dtype."""

    @abstractmethod
    def random_seed(self) -> int:
        """A draw from the framework's generator."""

    @abstractmethod
    def generator_state(self) -> bytes: ...

    @abstractmethod
    def reseed(self, seed: int) -> None: ...

    def empty_on_gpu(self, shape: Sequence[int], dtype: str) -> Tensor:
        raise NotImplementedError

    def multiply_on_gpu(self, x: Tensor, by_output: Tensor) -> Tensor:
        """`x @ by_output.T`, by the framework's library."""
        raise NotImplementedError

    def release_spare_memory(self) -> None:
        """Gives the GPU back what the framework's allocator holds for later."""
        raise NotImplementedError

    @property
    def is_gpu(self) -> bool:
        return self.gpu is not None

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return self.empty_on_gpu(shape, dtype) if self.is_gpu else self.wrap(mapped(shape, dtype))

    def upload(self, array: NDArray[Any], dtype: str | None = None) -> Tensor:
        """A contiguous copy on the device."""
        tensor = self.empty(array.shape, dtype or array.dtype.name)
        self.runtime.copy(tensor, np.ascontiguousarray(array, dtype))
        return tensor

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """A copy of a contiguous tensor. On a GPU it waits for it."""
        array = np.empty(tuple(tensor.shape), dtype_of(tensor))
        self.runtime.copy(array, tensor)
        return array

    def has_bfloat16(self) -> bool:
        if not self.is_gpu:
            return dlpack.has_bfloat16_products()
        return self.runtime.has_bfloat16(self.empty([1], "int32"))

    def free_bytes(self) -> int:
        self.release_spare_memory()
        return self.runtime.free_bytes(self.empty([1], "int32"))


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]
