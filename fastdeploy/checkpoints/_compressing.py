"""Lays out a model's quantized matrices in compressed-tensors' format, pack-quantized."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..network import Levels, Model
from ..ops.gpu import QuantizedWeight
from ._family import Family
from ._formats import FORMATS, INPUTS, OUTPUTS, Scheme
from ._sources import HEAD, AnySource, embeddings_of, full_name_of, sources_by_output

_METHOD = "compressed-tensors"
_FORMAT = FORMATS[_METHOD]


class Compressed:
    """
    Attributes:
        names: Ours, of the weights that it holds.
        tensors: By their full names.
        config: What it changes in config.json.
    """

    def __init__(self, model: Model, described: Model, family: Family) -> None:
        self.names: set[str] = set()
        self.tensors: dict[str, NDArray[Any]] = {}
        self.config: dict[str, Any] = {}
        self._family = family
        self._schemes: dict[str, Scheme | None] = {}  # by the full name of each module
        held = {name: getattr(part, leaf) for name, part, leaf, _ in model.named_weights()}
        for name, source in sources_by_output(described, family).items():
            if isinstance(held[name].stored, QuantizedWeight):
                self.names.add(name)
                self._add(source, Levels.unpack(held[name].source()))
            else:
                self._schemes |= dict.fromkeys(map(self._module_of, source.shapes))
        if self.names:
            if described.output_layer is None:
                self._add_tied_head()
            self.config["quantization_config"] = self._describe()

    def _add(self, source: AnySource, matrix: Levels) -> None:
        groups, bits, inputs = matrix.groups, matrix.bits, matrix.levels.shape[INPUTS]
        size = int(np.count_nonzero(groups == 0, axis=-1).max())
        if (groups != np.arange(inputs) // size).any():
            raise ValueError(
                f"{next(iter(source.shapes))} has permuted groups, which {_METHOD} cannot hold"
            )

        def split(by_output: NDArray[Any]) -> dict[str, NDArray[Any]]:
            return source.split(by_output.T if source.weight.output_axis == 1 else by_output)

        scheme = Scheme(bits, size if size < inputs else -1, has_zeros=matrix.zeros is not None)
        levels, scales = split(matrix.levels), split(matrix.scales)
        zeros = {} if matrix.zeros is None else split(matrix.zeros.astype(np.uint8))
        for name, shape in source.shapes.items():
            tensors = {
                _FORMAT.levels: _words(levels[name], bits, INPUTS),
                _FORMAT.scales: scales[name],
                _FORMAT.shape: np.array(shape, np.int64),
            }
            if zeros:
                tensors[_FORMAT.zeros] = _words(zeros[name], bits, OUTPUTS)
            self._schemes[module := self._module_of(name)] = scheme
            self.tensors |= {f"{module}.{leaf}": each for leaf, each in tensors.items()}

    def _add_tied_head(self) -> None:
        """vLLM cannot tie a packed table, so that is written twice. Our loader ties it again."""
        table, head = self._family.prefix + embeddings_of(self._family)[0], self._module_of(HEAD)
        self._schemes[head] = self._schemes[table]
        if self._schemes[table]:
            own = {k: v for k, v in self.tensors.items() if k.startswith(f"{table}.")}
            self.tensors |= {head + name.removeprefix(table): each for name, each in own.items()}
            self.config["tie_word_embeddings"] = False

    def _describe(self) -> dict[str, Any]:
        """vLLM finds tables and experts by class, so the commonest scheme targets the class."""
        by_class: dict[str, dict[Scheme, list[str]]] = defaultdict(lambda: defaultdict(list))
        embeddings = embeddings_of(self._family)
        for module, scheme in self._schemes.items():
            if scheme:
                kind = "Embedding" if module.endswith(embeddings) else "Linear"
                by_class[kind][scheme].append(module)
        groups: list[dict[str, Any]] = []
        for kind, by_scheme in by_class.items():
            (usual, _), *others = sorted(by_scheme.items(), key=lambda each: -len(each[1]))
            groups += [_group_of(usual, [kind]), *(_group_of(*each) for each in others)]
        return {
            "quant_method": _METHOD,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": each for index, each in enumerate(groups)},
            "ignore": [module for module, scheme in self._schemes.items() if not scheme],
        }

    def _module_of(self, name: str) -> str:
        return full_name_of(name, self._family).removesuffix(".weight")


def _group_of(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": scheme.bits, "symmetric": not scheme.has_zeros}
    if scheme.group_size == -1:
        return {"targets": targets, "weights": weights | {"strategy": "channel"}}
    grouping = {"strategy": "group", "group_size": scheme.group_size}
    return {"targets": targets, "weights": weights | grouping}


def _words(fields: NDArray[np.uint8], bits: int, axis: int) -> NDArray[np.int32]:
    fields = fields.swapaxes(axis, -1)
    spare = -fields.shape[-1] % (32 // bits)
    fields = np.pad(fields, [*[(0, 0)] * (fields.ndim - 1), (0, spare)])
    if bits == 4:
        fields = fields[..., ::2] | fields[..., 1::2] << 4
    return np.ascontiguousarray(np.ascontiguousarray(fields).view(np.int32).swapaxes(axis, -1))
