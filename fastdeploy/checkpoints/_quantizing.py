"""Quantizes a checkpoint's float matrices as they are loaded."""

from __future__ import annotations

import threading
from collections.abc import Iterable

import numpy as np

from .._tensor_files import TensorFiles
from ..network import Linear, Model, Stack
from ..ops.gpu import QuantizedWeight, quantize_weight
from ._sources import AnySource, Source

QUANTIZATIONS = {"wint8": 8, "wint4": 4}
_GROUP_SIZE = 32
_HEAD_BITS = 8  # its errors reach the logits unmixed


class Quantizer:
    """Routers, gates of shared experts and tables of positions are small, and stay as they are."""

    def __init__(
        self,
        quantization: str,
        model: Model,
        sources: dict[str, AnySource],
        files: TensorFiles,
        full_names: dict[str, str],
    ) -> None:
        assert model.embedding
        table = model.embedding.word_embeddings
        head = model.output_layer or table
        self._bits = {
            name: _HEAD_BITS if part is head else QUANTIZATIONS[quantization]
            for name, part, leaf, _ in model.named_weights()
            if leaf == "weight" and (part in (head, table) or isinstance(part, Linear | Stack))
        }
        self._sources, self._files, self._full_names = sources, files, full_names
        # The loading threads take turns, so that only one matrix is held as floats.
        self._turn = threading.Lock()

    def has(self, name: str) -> bool:
        return name in self._bits

    def read(self, name: str) -> QuantizedWeight:
        source, bits = self._sources[name], self._bits[name]
        with self._turn:
            if isinstance(source, Source):
                return self._quantize(source, bits)
            return _stacked([self._quantize(each, bits) for each in source.experts])

    def _quantize(self, source: AnySource, bits: int) -> QuantizedWeight:
        matrix = source.read(self._files, self._full_names)
        is_by_output = source.weight.output_axis != 1
        try:
            return quantize_weight(matrix, bits, _GROUP_SIZE, transposed=is_by_output)
        except ValueError:
            self._require_finite(self._full_names[name] for name in source.shapes)
            raise

    def _require_finite(self, names: Iterable[str]) -> None:
        for name in names:
            if not np.isfinite(self._files.read(name).astype(np.float32)).all():
                raise ValueError(
                    f"{name} has a NaN or an infinity, so it cannot be quantized"
                ) from None


def _stacked(experts: list[QuantizedWeight]) -> QuantizedWeight:
    words, scales = [each.words for each in experts], [each.scales for each in experts]
    return experts[0]._replace(words=np.stack(words), scales=np.stack(scales))
