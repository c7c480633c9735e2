"""Lays out a model's quantized matrices in compressed-tensors' format, pack-quantized."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..network import Levels, Model, narrowest_dtype
from ._family import Family
from ._formats import FORMATS, INPUTS, OUTPUTS, Scheme
from ._sources import HEAD, AnySource, full_name_of, head_source, sources_by_output

_METHOD = "compressed-tensors"
_FORMAT = FORMATS[_METHOD]


class Compressed:
    """
    Args:
        dtype: The one that other programs will compute in.

    Attributes:
        names: Ours, of the weights that it holds.
        tensors: By their full names.
        config: What it changes in config.json.
    """

    def __init__(self, model: Model, described: Model, family: Family, dtype: str) -> None:
        self.names: set[str] = set()
        self.tensors: dict[str, NDArray[Any]] = {}
        self.config: dict[str, Any] = {}
        self._family = family
        self._schemes: dict[str, Scheme | None] = {self._module_of(HEAD): None}  # by module
        held = {name: getattr(part, leaf) for name, part, leaf, _ in model.named_weights()}
        for name, source in sources_by_output(described, family).items():
            if not held[name].is_quantized:
                self._schemes |= dict.fromkeys(map(self._module_of, source.shapes))
                continue
            self.names.add(name)
            matrix = Levels.unpack(held[name].source())
            if not name.startswith("embedding."):
                self._add(source, matrix)
            elif name == "embedding.word_embeddings.weight" and described.output_layer is None:
                # The table may be rounded, since our loader finds it in the head and ties the two.
                self._add_table(source, matrix.values().astype(dtype, copy=False))
                self._add(head_source(source.weight), matrix)
                self.config["tie_word_embeddings"] = False
            else:
                values = matrix.values()
                self._add_table(source, values.astype(narrowest_dtype(values), copy=False))
        if any(self._schemes.values()):
            self.config["quantization_config"] = self._describe()

    def _add_table(self, source: AnySource, values: NDArray[Any]) -> None:
        """As floats, since transformers cannot load a packed embedding."""
        (name,) = source.shapes
        self.tensors[full_name_of(name, self._family)] = values
        self._schemes[self._module_of(name)] = None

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

    def _describe(self) -> dict[str, Any]:
        """vLLM finds experts by their class, so the commonest scheme has that as its target."""
        modules: dict[Scheme, list[str]] = defaultdict(list)
        for module, scheme in self._schemes.items():
            if scheme:
                modules[scheme].append(module)
        usual, *others = sorted(modules, key=lambda scheme: -len(modules[scheme]))
        groups = [
            _group_of(usual, ["Linear"]),
            *(_group_of(each, modules[each]) for each in others),
        ]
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


def _words(fields: NDArray[Any], bits: int, axis: int) -> NDArray[np.int32]:
    fields = fields.swapaxes(axis, -1)
    spare = -fields.shape[-1] % (32 // bits)
    fields = np.pad(fields, [*[(0, 0)] * (fields.ndim - 1), (0, spare)])
    if bits == 4:
        fields = fields[..., ::2] | fields[..., 1::2] << 4
    return np.ascontiguousarray(np.ascontiguousarray(fields).view(np.int32).swapaxes(axis, -1))
