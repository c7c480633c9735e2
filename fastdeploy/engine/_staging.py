"""A step's integers and options travel to the device in one buffer, by one copy."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from .._binding import Tensor
from ..devices import Device

# A type code of the module `array`, a shape, and the bytes. NumPy's arrays are slow to make
# here, since the weights have pushed its code out of the processor's cache.
Field: TypeAlias = tuple[str, tuple[int, ...], Any]
Fields: TypeAlias = dict[str, Field]

_FIRST_WORDS, _MOST_LAYOUTS = 1 << 15, 256


class Staging:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._allocate(_FIRST_WORDS)

    def send(self, fields: Fields) -> dict[str, Tensor]:
        """The fields as tensors, which hold until the next call. The same names and shapes usually
        give the very same dict, so a graph can read from it. Those of int64 must come first."""
        _, shapes, contents = zip(*fields.values(), strict=True)
        data = b"".join(contents)
        if len(data) >= len(self._bytes):
            self._allocate(1 << (len(data) // 8).bit_length())
        layout = *fields, *shapes
        tensors = self._layouts.get(layout) or self._lay_out(layout, fields)
        self._bytes[: len(data)] = data
        self._device.runtime.copy(self._words, self._host[: len(data) // 8 + 1])
        return tensors

    def fetch(self, ids: Tensor | None, count: int) -> list[int]:
        """The first `count`. It waits for the device, which is then done with what was sent."""
        if ids is None:
            if self._device.is_gpu:
                self._device.runtime.wait(self._words)
            return []
        self._device.runtime.copy(self._host, ids)
        return self._bytes.cast("q")[:count].tolist()

    def _allocate(self, count: int) -> None:
        device = self._device
        self._layouts: dict[Any, dict[str, Tensor]] = {}
        self._words = words = device.empty([count], "int64")
        self._host = device.runtime.pinned(words, count) if device.is_gpu else np.empty(count, "i8")
        self._bytes = self._host.data.cast("B")

    def _lay_out(self, layout: Any, fields: Fields) -> dict[str, Tensor]:
        if len(self._layouts) == _MOST_LAYOUTS:
            self._layouts.clear()
        tensors, offset = {}, 0
        for name, (code, shape, _) in fields.items():
            dtype, count = np.dtype(code), math.prod(shape)
            first, misalignment = divmod(offset, dtype.itemsize)
            assert not misalignment
            typed = self._device.view(self._words, dtype.name)
            tensors[name] = typed[first : first + count].reshape(shape)
            offset += count * dtype.itemsize
        self._layouts[layout] = tensors
        return tensors
