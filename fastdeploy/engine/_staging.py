"""A step's integers and options travel to the device in one buffer, by one copy."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._binding import Tensor
from ..devices import Device

Fields: TypeAlias = dict[str, NDArray[Any]]  # by name; each is int64, int32 or float32

_FIRST_WORDS, _MOST_LAYOUTS = 1 << 15, 256


class Staging:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._allocate(_FIRST_WORDS)

    def send(self, fields: Fields) -> dict[str, Tensor]:
        """The fields as tensors, which hold until the next call. The same names and shapes usually
        give the very same dict, so a graph can read from it."""
        # The widest first, so that each is aligned.
        fields = dict(sorted(fields.items(), key=lambda field: -field[1].itemsize))
        data = b"".join(fields.values())  # type: ignore[arg-type]
        if len(data) > len(self._bytes):
            self._allocate(1 << (len(data) // 8).bit_length())
        layout = *fields, *[array.shape for array in fields.values()]
        tensors = self._layouts.get(layout) or self._lay_out(layout, fields)
        self._bytes[: len(data)] = data
        self._device.runtime.copy(self._words, self._host[: len(data) // 8 + 1])
        return tensors

    def fetch(self, ids: Tensor | None) -> list[int]:
        """Waits for the device, which is then done with what was sent."""
        if ids is None:
            if self._device.is_gpu:
                self._device.runtime.wait(self._words)
            return []
        self._device.runtime.copy(self._host, ids)
        return self._host[: ids.shape[0]].tolist()

    def _allocate(self, count: int) -> None:
        device = self._device
        self._layouts: dict[Any, dict[str, Tensor]] = {}
        self._words = words = device.empty([count], "int64")
        self._host = device.runtime.pinned(words, count) if device.is_gpu else np.empty(count, "i8")
        self._bytes = memoryview(self._host).cast("B")

    def _lay_out(self, layout: Any, fields: Fields) -> dict[str, Tensor]:
        if len(self._layouts) == _MOST_LAYOUTS:
            self._layouts.clear()
        tensors, offset = {}, 0
        for name, array in fields.items():
            first = offset // array.itemsize
            typed = self._device.view(self._words, array.dtype.name)
            tensors[name] = typed[first : first + math.prod(array.shape)].reshape(array.shape)
            offset += array.nbytes
        self._layouts[layout] = tensors
        return tensors
