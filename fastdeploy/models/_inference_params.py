"""The memory that a model keeps between calls."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import paddle

from .._checks import check_int
from ..network import Caches, Model


class InferenceParams:
    """The caches of one model. The caller sets the offsets before each call.

    Attributes:
        sequence_len_offset: The tokens that the rows already hold. 0 starts them afresh.
        batch_size_offset: The cache row of the call's first sequence.
        key_value_memory_dict: By layer number, made on the first call. Attention has keys and
            values, each [max_batch_size, KV heads, max_sequence_length, head size]. A mixer has
            its convolution's and its scan's states, also with the batch first. If it stands
            beside attention, its key is (layer number, "mixer").
    """

    def __init__(self, max_batch_size: int, max_sequence_length: int) -> None:
        check_int("max_batch_size", max_batch_size, 1)
        check_int("max_sequence_length", max_sequence_length, 1)
        self.max_batch_size = max_batch_size
        self.max_sequence_length = max_sequence_length
        self.sequence_len_offset = 0
        self.batch_size_offset = 0
        self.key_value_memory_dict: Caches = {}
        self._lengths = [0] * max_batch_size
        self._model: weakref.ref[Model] | None = None

    def swap_key_value_dict(self, batch_idx: Sequence[int]) -> None:
        """Gives row i what row `batch_idx[i]` held, in every layer, as beam search needs."""
        rows = [int(row) for row in batch_idx]
        if len(rows) != self.max_batch_size or not all(0 <= row < len(rows) for row in rows):
            raise ValueError(
                f"batch_idx must hold {self.max_batch_size} rows, "
                f"each from 0 to {self.max_batch_size - 1}, got {rows}"
            )
        for number, (first, second) in self.key_value_memory_dict.items():
            index = paddle.to_tensor(rows, place=first.place)
            self.key_value_memory_dict[number] = first.gather(index), second.gather(index)
        self._lengths = [self._lengths[row] for row in rows]

    def _caches_for(self, model: Model, batch: int, new: int) -> Caches:
        """The caches for a call that adds `new` tokens to `batch` rows at the offsets."""
        first, past = self.batch_size_offset, self.sequence_len_offset
        check_int("batch_size_offset", first, 0)
        check_int("sequence_len_offset", past, 0)
        if first + batch > self.max_batch_size:
            raise ValueError(
                f"{batch} sequences at batch_size_offset {first} "
                f"exceed max_batch_size {self.max_batch_size}"
            )
        if past + new > self.max_sequence_length:
            raise ValueError(
                f"{new} tokens at sequence_len_offset {past} "
                f"exceed max_sequence_length {self.max_sequence_length}"
            )
        if self._model is not None and self._model() is not model:
            raise ValueError("these InferenceParams belong to another model or pipeline stage")
        for row, held in enumerate(self._lengths[first : first + batch], first):
            if past > held or (0 < past < held and not model.can_rewind):
                why = ", and a Mamba state cannot go back" if past < held else ""
                raise ValueError(
                    f"sequence_len_offset is {past}, but row {row} holds {held} tokens{why}"
                )
        if not self.key_value_memory_dict:
            self.key_value_memory_dict.update(
                model.new_caches(self.max_batch_size, self.max_sequence_length)
            )
        self._model = weakref.ref(model)
        return self.key_value_memory_dict

    def _advance(self, batch: int, new: int) -> None:
        """Notes that such a call goes ahead."""
        first = self.batch_size_offset
        self._lengths[first : first + batch] = [self.sequence_len_offset + new] * batch
