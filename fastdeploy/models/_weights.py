"""Copies a checkpoint's tensors into a model: a few megabytes at a time, and only this rank's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray

from ..layers.holder import Holder
from ..layers.tensor_files import TensorFiles

_DTYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float32}
_NUMBERS_AT_A_TIME = 1 << 20


def runs_of(span: range, row_size: int) -> Iterator[range]:
    step = max(_NUMBERS_AT_A_TIME // max(row_size, 1), 1)
    return (span[start : start + step] for start in range(0, len(span), step))


@dataclass(frozen=True)
class Source:
    """Where one parameter is stored."""

    layer: Holder
    leaf: str
    shapes: dict[str, list[int]]  # of the stored tensors, which are joined along their first axis
    is_transposed: bool

    def prepare(self, files: TensorFiles) -> None:
        """Checks the dtypes, and gives packed weights the stored one."""
        for name in self.shapes:
            if (dtype := files.dtypes[name]) not in _DTYPES:
                raise ValueError(f"{name} must be a float of 16 bits or more, got {dtype}")
        dtypes = {_DTYPES[files.dtypes[name]] for name in self.shapes}
        if self._is_packed():
            self.layer.renew_panels(dtypes.pop() if len(dtypes) == 1 else np.float32)

    def copy(self, files: TensorFiles, on_read: Callable[[int], object]) -> None:
        if self._is_packed() and (panels := self.layer.panels):
            is_by_output = self.is_transposed or self.layer.output_axis == 0
            for block, row in self._blocks(files):
                panels.write(*(block, row, 0) if is_by_output else (block.T, 0, row))
                on_read(block.size)
            return
        parameter = self.layer.peek(self.leaf)
        values = np.empty(list(parameter.shape), np.float32)
        target = values.T if self.is_transposed else values.reshape(len(values), -1)
        for block, row in self._blocks(files):
            target[row : row + len(block)] = block
            on_read(block.size)
        parameter.set_value(paddle.to_tensor(values).astype(parameter.dtype))

    def _is_packed(self) -> bool:
        return self.leaf == "weight" and self.layer.panels is not None

    def _blocks(self, files: TensorFiles) -> Iterator[tuple[NDArray[Any], int]]:
        """This rank's part in pieces of two axes, as stored, and the row where each begins."""
        shapes, share = list(self.shapes.values()), self.layer.layouts[self.leaf][1]
        spans = [[range(sum(shape[0] for shape in shapes))], *([range(n)] for n in shapes[0][1:2])]
        if share:
            spans[share.axis != self.is_transposed] = list(share.spans)
        row = 0
        for name, rows in self._stored_rows(spans[0]):
            for run in runs_of(rows, math.prod(shapes[0][1:])):
                parts = [
                    files.read(name, run, *columns) for columns in itertools.product(*spans[1:])
                ]
                block = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
                yield block.reshape(len(run), -1), row
                row += len(run)

    def _stored_rows(self, spans: list[range]) -> Iterator[tuple[str, range]]:
        for span in spans:
            start = 0
            for name, (count, *_) in self.shapes.items():
                yield name, range(count)[max(span.start - start, 0) : max(span.stop - start, 0)]
                start += count
