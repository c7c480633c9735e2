"""A matrix in the layout that the CPU's product reads fastest: see csrc/ops/linear/linear.h."""

from __future__ import annotations

import contextlib
import math
import mmap
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._binding.paddle_device import wrap

WIDTH = 32


class Panels:
    """[outputs, inputs], as zeros until they are written. `tensor` is what the ops take."""

    def __init__(self, outputs: int, inputs: int, dtype: DTypeLike) -> None:
        self.outputs, self.inputs, self.dtype = outputs, inputs, np.dtype(dtype)
        shape = math.ceil(outputs / WIDTH), inputs, WIDTH
        size = math.prod(shape)
        # Its own pages, so that they go back to the system with it. Neighbouring maps merge, and so
        # share huge pages, which stream faster.
        memory = mmap.mmap(-1, max(size * self.dtype.itemsize, 1), mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # the kernel may have none
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._array = np.frombuffer(memory, self.dtype, size).reshape(shape)
        self.tensor = wrap(self._array)

    @classmethod
    def of(cls, matrix: NDArray[np.float32]) -> Panels:
        """In 16 bits, if that changes no value."""
        with np.errstate(over="ignore"):
            for dtype in ml_dtypes.bfloat16, np.float16, np.float32:
                # The first row nearly always settles it.
                if all(np.array_equal(x.astype(dtype), x) for x in (matrix[:1], matrix)):
                    break
        outputs, inputs = matrix.shape
        panels = cls(outputs, inputs, dtype)
        panels.write(matrix, 0, 0)
        return panels

    def write(self, block: NDArray[Any], first_output: int, first_input: int) -> None:
        # NumPy moves integers faster than it does ml_dtypes' floats.
        bits = f"u{self.dtype.itemsize}"
        block = block.astype(self.dtype, copy=False).view(bits)
        target = self._array.view(bits)[:, first_input : first_input + block.shape[1]]
        while len(block):
            panel, column = divmod(first_output, WIDTH)
            some, block = block[: WIDTH - column], block[WIDTH - column :]
            target[panel, :, column : column + len(some)] = some.T
            first_output += len(some)

    def read(self) -> NDArray[np.float32]:
        rows = self._array.transpose(0, 2, 1).astype(np.float32, order="C")
        return rows.reshape(-1, self.inputs)[: self.outputs]
