"""Reads parts of the tensors in some safetensors files."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_DTYPES: dict[str, Any] = {
    "BOOL": bool,
    "BF16": ml_dtypes.bfloat16,
    "C64": np.complex64,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class TensorFiles:
    """Shapes and dtypes are read at once, and data on demand.

    The library only checks each file. To read through it, we would have to keep the file open,
    with every page that was read resident, or parse its header again for each tensor. A quantized
    mixture of experts has tens of thousands, so that would take hours.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self.shapes: dict[str, list[int]] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors names them
        self._paths: dict[str, str] = {}
        self._offsets: dict[str, int] = {}
        for path in map(str, paths):
            entries, start = _header_of(path)
            for name, entry in sorted(entries.items()):
                if name in self._paths:
                    raise ValueError(f"{name!r} is in both {self._paths[name]} and {path}")
                self.shapes[name], self.dtypes[name] = entry["shape"], entry["dtype"]
                self._paths[name], self._offsets[name] = path, start + entry["data_offsets"][0]

    def shape_of(self, name: str) -> list[int]:
        if name not in self._paths:
            raise ValueError(f"no tensor is named {name!r} in {sorted(set(self._paths.values()))}")
        return list(self.shapes[name])

    def read(self, name: str, *spans: range) -> NDArray[Any]:
        """A run of each of the first axes, in the stored dtype."""
        shape = tuple(self.shape_of(name))
        if (dtype := _DTYPES.get(self.dtypes[name])) is None:
            raise ValueError(f"{name!r} has the dtype {self.dtypes[name]}, which is not supported")
        whole = np.ndarray(
            shape, dtype, np.memmap(self._paths[name], mode="r"), self._offsets[name]
        )
        return np.array(whole[tuple(slice(span.start, span.stop) for span in spans)])


def _header_of(path: str) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where the data start."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries.pop("__metadata__", None)
            return entries, file.tell()
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut off or damaged, or is not a safetensors file: {error}"
        ) from None
