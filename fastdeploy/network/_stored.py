"""The forms in which a device holds a matrix of [outputs, inputs], or a stack of such."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._binding import Tensor
from ..devices import Device, on_huge_pages
from ..ops.gpu import QuantizedWeight, embedding_gather, linear, quantized_linear
from ..ops.gpu.for_layers import panel_linear, panel_rows, quantized_rows
from ._levels import BLOCK, Levels
from ._panels import WIDTH, from_panels, to_panels

# On a GPU, a product of more rows than this is bound by arithmetic, and goes to the framework.
# A recorded program has only our ops, whatever its number of rows.
MOST_OWN_ROWS = 64
# A quantized matrix must be widened for that, which takes more rows to repay. One with more outputs
# is a head, whose wide copy could be a large part of the model's memory.
_MOST_OWN_QUANTIZED_ROWS = 128
_MOST_WIDENED_OUTPUTS = 2**16


class Matrix(ABC):
    stored: Any  # as `moe_experts` takes it
    is_quantized = False  # if so, its `source` is a `QuantizedWeight`

    def __init__(self, device: Device, dtype: str) -> None:
        self._device, self._dtype = device, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return matrix_of, (self.source(), self._device, self._dtype)

    def source(self) -> NDArray[Any] | QuantizedWeight:
        """A copy of what it was made from."""
        return self.read()

    @abstractmethod
    def read(self) -> NDArray[Any]: ...

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def look_up(self, ids: Tensor, first_id: int) -> Tensor: ...


class _OnGpu(Matrix):
    def __init__(self, by_output: NDArray[Any], device: Device, dtype: str) -> None:
        super().__init__(device, dtype)
        self.stored = device.upload(by_output, dtype)

    def read(self) -> NDArray[Any]:
        return self._device.download(self.stored)

    def multiply(self, x: Tensor) -> Tensor:
        if x.shape[0] > MOST_OWN_ROWS:
            return self._device.multiply_on_gpu(x, self.stored)
        return linear(x, self.stored, transposed=True)

    def look_up(self, ids: Tensor, first_id: int) -> Tensor:
        return embedding_gather(ids, self.stored, first_id)


class _Panels(Matrix):
    """It keeps 16-bit values in 16 bits, and computes in float32."""

    def __init__(self, by_output: NDArray[Any], device: Device, dtype: str) -> None:
        super().__init__(device, dtype)
        self.stored, self._outputs = device.wrap(to_panels(by_output)), by_output.shape[-2]

    def read(self) -> NDArray[Any]:
        return from_panels(self._device.download(self.stored), self._outputs)

    def multiply(self, x: Tensor) -> Tensor:
        return panel_linear(x, self.stored, self._outputs)

    def look_up(self, ids: Tensor, first_id: int) -> Tensor:
        return panel_rows(ids, self.stored, self._outputs, first_id)


class _Quantized(Matrix):
    is_quantized = True

    def __init__(self, weight: QuantizedWeight, device: Device, dtype: str) -> None:
        super().__init__(device, dtype)
        self.stored = weight.map(self._place)
        self._like = device.empty([1], dtype if device.is_gpu else "float32")
        self._every_id = None
        if device.is_gpu and weight.order is None and weight.out_features <= _MOST_WIDENED_OUTPUTS:
            self._every_id = device.upload(np.arange(weight.out_features, dtype=np.int32))

    def _place(self, array: NDArray[Any]) -> Tensor:
        if self._device.is_gpu:
            return self._device.upload(array)
        np.copyto(copy := on_huge_pages(array.shape, array.dtype), array)
        return self._device.wrap(copy)

    def source(self) -> QuantizedWeight:
        return self.stored.map(self._device.download)

    def read(self) -> NDArray[Any]:
        return Levels.unpack(self.source()).values()

    def multiply(self, x: Tensor) -> Tensor:
        if self._every_id is not None and x.shape[0] > _MOST_OWN_QUANTIZED_ROWS:
            return self._device.multiply_on_gpu(x, self.look_up(self._every_id, 0))
        return quantized_linear(x, self.stored)

    def look_up(self, ids: Tensor, first_id: int) -> Tensor:
        return quantized_rows(ids, self.stored, first_id, self._like)


class _Pairs(_Quantized):
    """Rounded to bfloat16, for a CPU that multiplies those. It rounds the rows too."""

    is_quantized = False

    def __init__(self, by_output: NDArray[Any], device: Device, dtype: str) -> None:
        *stack, outputs, inputs = by_output.shape
        padded = np.zeros([*stack, outputs, inputs + -inputs % BLOCK], "bfloat16")
        padded[..., :inputs] = by_output
        pairs = to_panels(padded.view(np.int32), np.int32)
        words = pairs.reshape(*pairs.shape[:-2], -1, BLOCK // 2, WIDTH)
        super().__init__(
            QuantizedWeight(words, None, None, None, inputs, outputs, BLOCK), device, dtype
        )

    def _place(self, array: NDArray[Any]) -> Tensor:
        return self._device.wrap(array)

    def source(self) -> Any:
        return self.read()

    def read(self) -> NDArray[Any]:
        words = self._device.download(self.stored.words)
        pairs = from_panels(words.reshape(*words.shape[:-3], -1, WIDTH), self.stored.out_features)
        return np.ascontiguousarray(pairs).view("bfloat16")[..., : self.stored.in_features]


def matrix_of(source: NDArray[Any] | QuantizedWeight, device: Device, dtype: str) -> Matrix:
    """In the form that the device's product reads fastest. `source` is of NumPy's arrays."""
    if isinstance(source, QuantizedWeight):
        return _Quantized(source, device, dtype)
    on_cpu = _Pairs if dtype == "bfloat16" else _Panels
    return (_OnGpu if device.is_gpu else on_cpu)(source, device, dtype)
