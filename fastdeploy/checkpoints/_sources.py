"""Where a checkpoint stores each of a model's weights."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._tensor_files import TensorFiles
from ..network import Model, Weight, attention_head_dim, kv_heads
from ._family import Family

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Source:
    weight: Weight
    shapes: dict[str, list[int]]  # of the stored tensors, which are joined along their first axis
    is_transposed: bool

    def read(self, files: TensorFiles, full_names: dict[str, str]) -> NDArray[Any]:
        """This rank's share, as a state dict has it. Nothing else is read."""
        weight, shapes = self.weight, list(self.shapes.values())
        spans = [[range(sum(shape[0] for shape in shapes))], *([range(n)] for n in shapes[0][1:2])]
        if weight.spans:
            spans[weight.axis != self.is_transposed] = _merged(weight.spans)
        blocks = [
            _join(
                [files.read(full_names[name], rows, *run) for run in itertools.product(*spans[1:])],
                1,
            )
            for name, rows in self._stored_rows(spans[0])
            if rows
        ]
        whole = _join(blocks, 0)
        if whole.dtype == np.float64:
            whole = whole.astype(np.float32)
        if len(weight.shape) == 1:
            return whole.ravel()
        return whole.T if self.is_transposed else whole.reshape(len(whole), -1)

    def split(self, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The whole weight, as the tensors that are stored."""
        ends = list(itertools.accumulate(shape[0] for shape in self.shapes.values()))
        parts = np.split(array.T if self.is_transposed else array, ends[:-1])
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: np.ascontiguousarray(part).reshape(shape) for (name, shape), part in named}

    def _stored_rows(self, spans: list[range]) -> Iterator[tuple[str, range]]:
        for span in spans:
            start = 0
            for name, (count, *_) in self.shapes.items():
                yield name, range(count)[max(span.start - start, 0) : max(span.stop - start, 0)]
                start += count


@dataclass(frozen=True)
class StackedSource:
    """Of a weight whose first axis runs over experts, each of which is stored apart."""

    weight: Weight
    experts: list[Source]

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: shape for each in self.experts for name, shape in each.shapes.items()}

    def read(self, files: TensorFiles, full_names: dict[str, str]) -> NDArray[Any]:
        return _join([each.read(files, full_names)[None] for each in self.experts], 0)

    def split(self, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        parts = (each.split(matrix) for each, matrix in zip(self.experts, array, strict=True))
        return {name: tensor for part in parts for name, tensor in part.items()}


@dataclass(frozen=True)
class WholeStackSource:
    """Of a weight whose first axis runs over experts, and which is stored in just that form."""

    weight: Weight
    name: str

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {self.name: list(self.weight.shape)}

    def read(self, files: TensorFiles, full_names: dict[str, str]) -> NDArray[Any]:
        before = map(range, self.weight.shape[: self.weight.axis])
        runs = [*([whole] for whole in before), _merged(self.weight.spans)]
        blocks = [files.read(full_names[self.name], *run) for run in itertools.product(*runs)]
        return _join(blocks, self.weight.axis)

    def split(self, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {self.name: np.ascontiguousarray(array)}


def _merged(spans: Any) -> list[range]:
    is_one_run = all(a.stop == b.start for a, b in itertools.pairwise(spans))
    return [range(spans[0].start, spans[-1].stop)] if is_one_run else list(spans)


def _join(parts: list[NDArray[Any]], axis: int) -> NDArray[Any]:
    if len(parts) == 1:
        return parts[0]
    is_mixed = len({part.dtype for part in parts}) > 1
    return np.concatenate([part.astype(np.float32) for part in parts] if is_mixed else parts, axis)


def sources_of(
    model: Model, family: Family
) -> dict[str, Source | StackedSource | WholeStackSource]:
    """By our names. The stored names lack the family's prefix."""
    key_rows = kv_heads(model.config) * attention_head_dim(model.config)
    return {
        name: _stack_of(name, weight, family)
        if len(weight.shape) == 3
        else _source_of(name, weight, family, key_rows)
        for name, _, _, weight in model.named_weights()
    }


def _stack_of(name: str, weight: Weight, family: Family) -> StackedSource | WholeStackSource:
    one = replace(weight, shape=weight.shape[1:], axis=weight.axis - 1, output_axis=0)
    experts = [_source_of(name, one, family, expert=index) for index in range(weight.shape[0])]
    if "{expert}" in str(_their_module(name, family)):
        return StackedSource(weight, experts)
    return WholeStackSource(weight, *experts[0].shapes)


def _their_module(name: str, family: Family) -> str | tuple[str, ...]:
    return family.modules[re.sub(r"\.\d+\.", ".{}.", name.rpartition(".")[0])]


def _source_of(
    name: str, weight: Weight, family: Family, key_rows: int = 0, expert: int = 0
) -> Source:
    (module, _, leaf), shape = name.rpartition("."), list(weight.shape)
    if module == "output_layer":
        return Source(weight, {HEAD: shape}, False)
    theirs = _their_module(name, family)
    layer = re.findall(r"\.(\d+)\.", module)
    modules = [theirs] if isinstance(theirs, str) else theirs
    names = [f"{each.format(*layer, expert=expert)}.{leaf}" for each in modules]

    is_transposed = weight.output_axis == 1 and not family.stores_in_by_out
    if is_transposed:
        shape.reverse()
    if name.endswith("conv1d.weight"):
        shape.insert(1, 1)
    if name.endswith("e_score_correction_bias"):
        shape.insert(0, 1)
    rows = [shape[0] // len(names)] * len(names)
    if len(names) == 3:  # queries, keys and values
        rows = [shape[0] - 2 * key_rows, key_rows, key_rows]
    shapes = {name: [count, *shape[1:]] for name, count in zip(names, rows, strict=True)}
    return Source(weight, shapes, is_transposed)
