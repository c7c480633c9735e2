"""Reads the matrices of a quantized checkpoint, with their integers and scales as they are."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._tensor_files import TensorFiles
from ..network import Levels, Model
from ..ops.gpu import QuantizedWeight
from ._family import Family
from ._formats import INPUTS, OUTPUTS, Format, Module, Scheme, Schemes
from ._inventory import FLOATS, INDICES, WORDS, Wanted
from ._sources import (
    Source,
    StackedSource,
    WholeStackSource,
    embeddings_of,
    joined,
    sources_by_output,
)

T = TypeVar("T")
_COMPARED_ROWS = 256


class PackedMatrices:
    """A packed matrix goes by the name that it would have as floats, which ends in ".weight".

    Attributes:
        schemes: Of each module that its config says is packed.
    """

    def __init__(
        self,
        form: Format,
        scheme_of: Schemes,
        model: Model,
        family: Family,
        files: TensorFiles,
        full_names: dict[str, str],
    ) -> None:
        self._format, self._files, self._full_names = form, files, full_names
        self._sources = sources_by_output(model, family)
        self._shapes = {k: v for each in self._sources.values() for k, v in each.shapes.items()}
        self.schemes: dict[str, Scheme] = {}
        packed = {name for name in self._shapes if self._has(name, form.levels)}
        kinds, embeddings = set(map(_kind_of, packed)), embeddings_of(family)
        for name in self._shapes:
            leaf = form.levels if name in packed else "weight"
            module = full_names.get(_beside(name, leaf), name).rpartition(".")[0]
            scheme = scheme_of(Module(module, module.endswith(embeddings), name in packed))
            if name in packed and not scheme:
                raise ValueError(
                    f"{module}.{leaf} is quantized, but quantization_config leaves that module out"
                )
            # Quantizers pass over some kinds of module, such as routers, and do not say so.
            if scheme and (_kind_of(name) in kinds or not packed):
                self.schemes[name] = scheme

    def inventory(self, as_floats: dict[str, Wanted]) -> dict[str, Wanted]:
        """The tensors that the checkpoint must have."""
        wanted = {name: each for name, each in as_floats.items() if name not in self.schemes}
        for name, scheme in self.schemes.items():
            wanted |= {_beside(name, k): v for k, v in self._tensors_of(name, scheme).items()}
            # AutoGPTQ gave every module a bias, of zeros if the model has none.
            bias = _beside(name, "bias")
            is_extra = bias in self._full_names and bias not in as_floats
            if is_extra and not self._files.read(self._full_names[bias]).any():
                wanted[bias] = Wanted(self._shapes[name][:1])
        return wanted

    def has(self, ours: str) -> bool:
        return ours in self._sources and any(k in self.schemes for k in self._sources[ours].shapes)

    def read(self, ours: str) -> NDArray[Any] | QuantizedWeight:
        """This rank's share. What our layout cannot hold is restored to floats, which are exact."""
        source = self._sources[ours]
        if isinstance(source, StackedSource):
            whole = _stacked([self._share(expert) for expert in source.experts])
        else:
            whole = self._share(source)
        if isinstance(whole, Levels):
            packed = whole.pack()
            if packed.order is None or not ours.startswith("embedding."):  # rows are read in order
                return packed
        return _floats(whole).T if source.weight.output_axis == 1 else _floats(whole)

    def restores_to(self, packed: str, floats: str) -> bool:
        """Whether the second matrix is the first, rounded to its own dtype."""
        if packed not in self.schemes or floats in self.schemes:
            return False
        outputs, inputs = map(range, self._shapes[packed])

        def agree(rows: range) -> bool:
            found = _floats(self._piece(floats, (rows, inputs)))
            expected = _floats(self._piece(packed, (rows, inputs))).astype(found.dtype)
            return expected.tobytes() == found.tobytes()

        return all(agree(outputs[at : at + _COMPARED_ROWS]) for at in outputs[::_COMPARED_ROWS])

    def _tensors_of(self, name: str, scheme: Scheme) -> dict[str, Wanted]:
        form, shape = self._format, self._shapes[name]
        per_group = [*shape[:-1], _count_groups(shape[INPUTS], scheme)]

        def words(sizes: list[int], axis: int) -> Wanted:
            sizes = list(sizes)
            sizes[axis] = -(-sizes[axis] * scheme.bits // 32)
            return Wanted(self._as_stored(sizes), WORDS)

        tensors = {
            form.levels: words(shape, form.levels_packed_along),
            form.scales: Wanted(self._as_stored(per_group), FLOATS),
        }
        if scheme.has_zeros:
            tensors[form.zeros] = words(per_group, OUTPUTS)
        if form.groups and (scheme.is_permuted or self._has(name, form.groups)):
            tensors[form.groups] = Wanted([*shape[:OUTPUTS], shape[INPUTS]], INDICES)
        if form.shape and self._has(name, form.shape):
            tensors[form.shape] = Wanted([len(shape)], INDICES)
        return tensors

    def _share(self, source: Source | WholeStackSource) -> Levels | NDArray[Any]:
        return _fused([self._piece(*each) for each in source.pieces()])

    def _piece(self, name: str, spans: Sequence[range]) -> Levels | NDArray[Any]:
        if not (scheme := self.schemes.get(name)):
            return self._files.read(self._full_names[name], *spans)
        form, shape, bits = self._format, self._shapes[name], scheme.bits

        def full(leaf: str) -> str:
            return self._full_names[_beside(name, leaf)]

        noted = form.shape and self._full_names.get(_beside(name, form.shape))
        if noted and (found := self._files.read(noted).tolist()) != shape:
            raise ValueError(f"{noted} must be {shape} by its config, got {found}")
        per_group = [*spans[:-1], range(_count_groups(shape[INPUTS], scheme))]
        scales = self._matrix(full(form.scales), per_group)
        if not np.isfinite(scales.astype(np.float32)).all():
            raise ValueError(f"{full(form.scales)} has a NaN or an infinity")
        zeros = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
        if scheme.has_zeros:
            zeros = self._fields(full(form.zeros), per_group, OUTPUTS, bits)
            zeros = (zeros + scheme.added_to_zeros) & (2**bits - 1)
        levels = self._fields(full(form.levels), spans, form.levels_packed_along, bits)
        return Levels(bits, levels, scales, zeros, self._groups(name, scheme, spans))

    def _groups(self, name: str, scheme: Scheme, spans: Sequence[range]) -> NDArray[Any]:
        *stack, _, inputs = spans
        leaf, width = self._format.groups, self._shapes[name][INPUTS]
        if leaf and self._has(name, leaf):
            full_name, count = self._full_names[_beside(name, leaf)], _count_groups(width, scheme)
            groups = self._files.read(full_name, *stack, inputs)
            if groups.min() >= 0 and groups.max() < count:
                return groups
            if scheme.is_permuted or (groups != -1).any():  # -1 is compressed-tensors' "unset"
                raise ValueError(f"{full_name} must name groups from 0 to {count - 1}")
        size = width if scheme.group_size == -1 else scheme.group_size
        groups = np.arange(inputs.start, inputs.stop) // size
        return np.broadcast_to(groups, (*map(len, stack), len(inputs)))

    def _fields(self, name: str, spans: Sequence[range], axis: int, bits: int) -> NDArray[np.uint8]:
        """The values that are packed into words along `axis`."""
        in_words, run, per_word = list(spans), spans[axis], 32 // bits
        in_words[axis] = range(run.start // per_word, -(-run.stop // per_word))
        words = self._matrix(name, in_words).swapaxes(axis, -1)
        fields = np.ascontiguousarray(words).view(np.uint8)
        if bits == 4:  # each half of a byte gets a byte of its own
            wide = fields.astype(np.uint16)
            fields = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
        if order := self._format.order:
            by_word = fields.reshape(-1, per_word)
            fields = np.take(by_word, np.argsort(order), axis=1).reshape(fields.shape)
        return fields[..., run.start % per_word :][..., : len(run)].swapaxes(axis, -1)

    def _matrix(self, name: str, spans: Sequence[range]) -> NDArray[Any]:
        stored = self._files.read(name, *self._as_stored(spans))
        return stored.swapaxes(OUTPUTS, INPUTS) if self._format.is_transposed else stored

    def _as_stored(self, by_axis: Sequence[T]) -> list[T]:
        *stack, outputs, inputs = by_axis
        return [*stack, inputs, outputs] if self._format.is_transposed else list(by_axis)

    def _has(self, name: str, leaf: str) -> bool:
        return _beside(name, leaf) in self._full_names


def _beside(name: str, leaf: str) -> str:
    return name.removesuffix("weight") + leaf


def _kind_of(name: str) -> str:
    """It is the same in every layer, and for every expert."""
    return re.sub(r"\.\d+\.", ".", name)


def _count_groups(inputs: int, scheme: Scheme) -> int:
    return 1 if scheme.group_size == -1 else -(-inputs // scheme.group_size)


def _floats(part: Levels | NDArray[Any]) -> NDArray[Any]:
    return part.values() if isinstance(part, Levels) else part


def _are_alike(parts: list[Any]) -> bool:
    return all(
        isinstance(each, Levels)
        and (each.bits, each.scales.shape[-1]) == (parts[0].bits, parts[0].scales.shape[-1])
        for each in parts
    )


def _fused(parts: list[Any]) -> Levels | NDArray[Any]:
    """One after the other along the outputs."""
    if not (_are_alike(parts) and all(np.array_equal(p.groups, parts[0].groups) for p in parts)):
        return joined(map(_floats, parts), OUTPUTS)
    names = "levels", "scales", "zeros"
    return replace(parts[0], **{k: joined((getattr(p, k) for p in parts), OUTPUTS) for k in names})


def _stacked(parts: list[Any]) -> Levels | NDArray[Any]:
    if not _are_alike(parts):
        return joined((_floats(each)[None] for each in parts), 0)
    arrays = {
        k: joined((getattr(p, k)[None] for p in parts), 0) for k in ("levels", "scales", "zeros")
    }
    return Levels(parts[0].bits, groups=np.stack([each.groups for each in parts]), **arrays)
