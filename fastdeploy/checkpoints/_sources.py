"""Where a checkpoint stores each of a model's weights."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._tensor_files import TensorFiles
from ..network import Model, Sections, Weight
from ._family import Family

HEAD = "lm_head.weight"
# A stored tensor's name, and a run of each of its first axes.
Piece: TypeAlias = tuple[str, tuple[range, ...]]


@dataclass(frozen=True)
class Source:
    weight: Weight
    shapes: dict[str, list[int]]  # of the stored tensors
    runs: list[tuple[str, range]]  # of their first axes, in the order in which they are joined
    is_transposed: bool

    def pieces(self) -> list[Piece]:
        """Those that this rank needs, in the order of its outputs."""
        weight, shapes = self.weight, list(self.shapes.values())
        spans = [[range(sum(shape[0] for shape in shapes))], *([range(n)] for n in shapes[0][1:2])]
        if weight.spans:
            spans[weight.axis != self.is_transposed] = _merged(weight.spans)
        return [
            (name, (rows, *run))
            for name, rows in self._stored_rows(spans[0])
            for run in itertools.product(*spans[1:])
            if rows
        ]

    def read(self, files: TensorFiles, full_names: dict[str, str]) -> NDArray[Any]:
        """This rank's share, as a state dict has it. Nothing else is read."""
        is_by_input = self.weight.output_axis == 1 and not self.is_transposed
        parts = (files.read(full_names[name], *spans) for name, spans in self.pieces())
        whole = joined(parts, int(is_by_input))
        if len(self.weight.shape) == 1:
            return whole.ravel()
        return whole.T if self.is_transposed else whole.reshape(len(whole), -1)

    def split(self, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The whole weight, as the tensors that are stored. A matrix's stored rows may have any
        length, so this serves its scales too."""
        whole = array.T if self.is_transposed else array
        ends = list(itertools.accumulate(len(rows) for _, rows in self.runs))
        shapes = self.shapes
        if self.weight.output_axis is not None:
            shapes = {name: [shape[0], whole.shape[1]] for name, shape in shapes.items()}
        tensors = {name: np.empty(shape, array.dtype) for name, shape in shapes.items()}
        for (name, rows), part in zip(self.runs, np.split(whole, ends[:-1]), strict=True):
            tensors[name][rows.start : rows.stop] = part.reshape(-1, *shapes[name][1:])
        return tensors

    def _stored_rows(self, spans: list[range]) -> Iterator[tuple[str, range]]:
        for span in spans:
            start = 0
            for name, rows in self.runs:
                yield name, rows[max(span.start - start, 0) : max(span.stop - start, 0)]
                start += len(rows)


@dataclass(frozen=True)
class StackedSource:
    """Of a weight whose first axis runs over experts, each of which is stored apart."""

    weight: Weight
    experts: list[Source]

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: shape for each in self.experts for name, shape in each.shapes.items()}

    def read(self, files: TensorFiles, full_names: dict[str, str]) -> NDArray[Any]:
        return joined((each.read(files, full_names)[None] for each in self.experts), 0)

    def split(self, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        parts = (each.split(matrix) for each, matrix in zip(self.experts, array, strict=True))
        return {name: tensor for part in parts for name, tensor in part.items()}


@dataclass(frozen=True)
class WholeStackSource:
    """Of a weight whose first axis runs over experts, and which is stored in just that form."""

    weight: Weight
    name: str
    expert: int | None = None  # if given, only its matrix is read

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {self.name: list(self.weight.shape)}

    @property
    def experts(self) -> list[WholeStackSource]:
        return [replace(self, expert=index) for index in range(self.weight.shape[0])]

    def pieces(self) -> list[Piece]:
        runs = [[range(size)] for size in self.weight.shape]
        runs[self.weight.axis] = _merged(self.weight.spans)
        if self.expert is not None:
            runs[0] = [range(self.expert, self.expert + 1)]
        return [(self.name, spans) for spans in itertools.product(*runs)]

    def read(self, files: TensorFiles, full_names: dict[str, str]) -> NDArray[Any]:
        stack = joined((files.read(full_names[name], *spans) for name, spans in self.pieces()), 1)
        return stack if self.expert is None else stack[0]

    def split(self, array: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {self.name: np.ascontiguousarray(array)}


AnySource: TypeAlias = Source | StackedSource | WholeStackSource


def _merged(spans: Any) -> list[range]:
    is_one_run = all(a.stop == b.start for a, b in itertools.pairwise(spans))
    return [range(spans[0].start, spans[-1].stop)] if is_one_run else list(spans)


def joined(arrays: Iterable[NDArray[Any]], axis: int) -> NDArray[Any]:
    """In the parts' dtype if they share one of 32 bits or fewer, and otherwise in float32."""
    parts = list(arrays)
    if len({part.dtype for part in parts}) > 1 or parts[0].dtype == np.float64:
        parts = [part.astype(np.float32) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def sources_of(model: Model, family: Family) -> dict[str, AnySource]:
    """By our names. The stored names lack the family's prefix."""
    return {
        name: (_stack_of if len(weight.shape) == 3 else _source_of)(name, weight, family)
        for name, _, _, weight in model.named_weights()
    }


def sources_by_output(model: Model, family: Family) -> dict[str, AnySource]:
    """Of the matrices, with a row for each output. Packed ones are so in any family."""
    sources = sources_of(model, replace(family, stores_in_by_out=False))
    return {name: each for name, each in sources.items() if each.weight.output_axis is not None}


def head_source(weight: Weight) -> Source:
    return Source(weight, {HEAD: list(weight.shape)}, [(HEAD, range(weight.shape[0]))], False)


def full_name_of(name: str, family: Family) -> str:
    return name if name == HEAD else family.prefix + name


def embeddings_of(family: Family) -> tuple[str, ...]:
    """Their modules that are of the class Embedding. The word table comes first."""
    ours = "embedding.word_embeddings", "embedding.position_embeddings"
    return tuple(str(family.modules[each]) for each in ours if each in family.modules)


def _stack_of(name: str, weight: Weight, family: Family) -> StackedSource | WholeStackSource:
    one = replace(weight, shape=weight.shape[1:], axis=weight.axis - 1, output_axis=0)
    experts = [_source_of(name, one, family, expert=index) for index in range(weight.shape[0])]
    if "{expert}" in str(_their_module(name, family)):
        return StackedSource(weight, experts)
    (stored,) = experts[0].shapes
    return WholeStackSource(weight, stored)


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".{}.", name)


def _their_module(name: str, family: Family) -> str | tuple[str, ...]:
    return family.modules[_in_any_layer(name.rpartition(".")[0])]


def _source_of(name: str, weight: Weight, family: Family, expert: int = 0) -> Source:
    (module, _, leaf), shape = name.rpartition("."), list(weight.shape)
    if module == "output_layer":
        return head_source(weight)
    is_transposed = weight.output_axis == 1 and not family.stores_in_by_out
    if is_transposed:
        shape.reverse()
    if (axis := family.unit_axes.get(_in_any_layer(name))) is not None:
        shape.insert(axis, 1)

    theirs = _their_module(name, family)
    if isinstance(theirs, str):
        theirs, sections = (theirs,), Sections(shape[:1])
    else:
        sections = weight.sections or Sections([shape[0] // len(theirs)] * len(theirs))
    layer, shapes, runs = re.findall(r"\.(\d+)\.", module), {}, []
    for place, each in enumerate(theirs):
        sizes = [size for other, size in zip(theirs, sections.sizes, strict=True) if other == each]
        stored = f"{each.format(*layer, expert=expert)}.{leaf}"
        shapes[stored] = [sum(sizes), *shape[1:]]
        groups = sections.heads if each in family.interleaved else 1
        runs += [(stored, rows) for rows in _rows_of(theirs[:place].count(each), sizes, groups)]
    return Source(weight, shapes, runs, is_transposed)


def _rows_of(section: int, sizes: list[int], groups: int) -> list[range]:
    """In a tensor of `groups` equal runs, each of which has a piece of every section in turn."""
    first, count = sum(sizes[:section]) // groups, sizes[section] // groups
    return [range(start, start + count) for start in range(first, sum(sizes), sum(sizes) // groups)]
