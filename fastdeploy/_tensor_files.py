"""Reads parts of the tensors in some safetensors files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16, which safetensors asks for by name)
from numpy.typing import NDArray


class TensorFiles:
    """Shapes and dtypes are read at once, and data on demand."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self.shapes: dict[str, list[int]] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors names them
        self._paths: dict[str, str] = {}
        for path in map(str, paths):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (it cannot be iterated)
                    if name in self._paths:
                        raise ValueError(f"{name!r} is in both {self._paths[name]} and {path}")
                    entry = file.get_slice(name)
                    self.shapes[name], self.dtypes[name] = entry.get_shape(), entry.get_dtype()
                    self._paths[name] = path

    def shape_of(self, name: str) -> list[int]:
        if name not in self._paths:
            raise ValueError(f"no tensor is named {name!r} in {sorted(set(self._paths.values()))}")
        return list(self.shapes[name])

    def read(self, name: str, *spans: range) -> NDArray[Any]:
        """A run of each of the first axes, in the stored dtype."""
        is_whole = all(len(s) == n for s, n in zip(spans, self.shape_of(name), strict=False))
        # A file is mapped while it is open, and the pages read would stay resident with it.
        with _open(self._paths[name]) as file:
            if is_whole:
                return file.get_tensor(name)
            # safetensors refuses an empty slice, so that is cut from the first element.
            wanted = tuple(slice(span.start, span.stop) if span else slice(1) for span in spans)
            return file.get_slice(name)[wanted][tuple(slice(len(span)) for span in spans)]


def _open(path: str) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut off or damaged, or is not a safetensors file: {error}"
        ) from None
