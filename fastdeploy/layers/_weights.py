"""Reads one rank's part of a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from .._binding import Tensor
from ..distributed import _collectives as collectives
from ..distributed._pieces import chunk


@dataclass(frozen=True)
class ProcessGroup:
    """A group of Paddle's, with the two methods that tensor-parallel layers ask for."""

    paddle_group: collectives.Group

    def rank(self) -> int:
        return collectives.rank(self.paddle_group)

    def size(self) -> int:
        return collectives.size(self.paddle_group)


class Weights:
    """The tensors in some safetensors files, of which each rank reads only its own slice.

    It needs the package `safetensors`, from the extra `models`. Tensors go to Paddle's current
    device.

    Args:
        filenames: One file or several. A tensor's name may appear in only one.
        dtype: What to convert floating-point tensors to, or None to keep them as stored.
        process_group: A group from `paddle.distributed.new_group`, or None for all ranks.
    """

    def __init__(
        self,
        filenames: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        dtype: Any = None,
        process_group: collectives.Group = None,
    ) -> None:
        self.dtype = dtype
        self.process_group = ProcessGroup(process_group)
        self._paths: dict[str, str] = {}
        paths = [filenames] if isinstance(filenames, str | os.PathLike) else filenames
        for path in map(str, paths):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (the file is not iterable)
                    if name in self._paths:
                        raise ValueError(f"{name!r} is in both {self._paths[name]} and {path}")
                    self._paths[name] = path

    def get_shape(self, name: str) -> list[int]:
        with self._open_file_of(name) as file:
            return file.get_slice(name).get_shape()

    def get_tensor(self, name: str) -> Tensor:
        """The whole tensor."""
        with self._open_file_of(name) as file:
            return self._to_paddle(file.get_tensor(name))

    def get_partial_sharded(self, name: str, dim: int) -> Tensor:
        """This rank's block of ceil(size / ranks) along `dim`. Late blocks are short or empty."""
        shape = self.get_shape(name)
        if not 0 <= dim < len(shape):
            raise ValueError(f"{name!r} has shape {shape}, so it cannot be split along dim {dim}")
        span = chunk(shape[dim], self.process_group.size(), self.process_group.rank())
        before = (slice(None),) * dim
        # safetensors refuses an empty slice, so an empty block is cut from the first.
        wanted = slice(span.start, span.stop) if span else slice(0, 1)
        with self._open_file_of(name) as file:
            block = file.get_slice(name)[(*before, wanted)]
        return self._to_paddle(block[(*before, slice(len(span)))])

    def _open_file_of(self, name: str) -> Any:
        # A file is mapped while it is open, and the pages read would stay resident with it.
        if name not in self._paths:
            raise ValueError(f"no tensor is named {name!r} in {sorted(set(self._paths.values()))}")
        return _open(self._paths[name])

    def _to_paddle(self, array: np.ndarray[Any, Any]) -> Tensor:
        # Paddle takes uint16 to mean bfloat16.
        is_bfloat16 = array.dtype == ml_dtypes.bfloat16
        tensor = paddle.to_tensor(array.view(np.uint16) if is_bfloat16 else array)
        converts = self.dtype is not None and tensor.is_floating_point()
        return tensor.astype(self.dtype) if converts else tensor


def _open(path: str) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from error
