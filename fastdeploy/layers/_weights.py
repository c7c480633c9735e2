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
from .._tensor_files import TensorFiles
from ..distributed import collectives
from ..distributed.pieces import chunk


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
        self._files = TensorFiles(
            [filenames] if isinstance(filenames, str | os.PathLike) else filenames
        )

    def get_shape(self, name: str) -> list[int]:
        return self._files.shape_of(name)

    def get_tensor(self, name: str) -> Tensor:
        """The whole tensor."""
        return self._to_paddle(self._files.read(name))

    def get_partial_sharded(self, name: str, dim: int) -> Tensor:
        """This rank's block of ceil(size / ranks) along `dim`. Late blocks are short or empty."""
        shape = self.get_shape(name)
        if not 0 <= dim < len(shape):
            raise ValueError(f"{name!r} has shape {shape}, so it cannot be split along dim {dim}")
        span = chunk(shape[dim], self.process_group.size(), self.process_group.rank())
        return self._to_paddle(self._files.read(name, *map(range, shape[:dim]), span))

    def _to_paddle(self, array: np.ndarray[Any, Any]) -> Tensor:
        # Paddle takes uint16 to mean bfloat16.
        is_bfloat16 = array.dtype == ml_dtypes.bfloat16
        tensor = paddle.to_tensor(array.view(np.uint16) if is_bfloat16 else array)
        converts = self.dtype is not None and tensor.is_floating_point()
        return tensor.astype(self.dtype) if converts else tensor
