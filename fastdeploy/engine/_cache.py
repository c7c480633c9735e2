"""The memory in which a loop's models remember their sequences, and how large it is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._binding import Tensor
from ..network import Caches, Model
from ._blocks import BLOCK_SIZE, blocks_for
from ._limits import Limits

# Where no size is set, the CPU's cache starts at these. It keeps as many tokens of past requests.
_FIRST_TOKENS, _FIRST_SLOTS = 4096, 8
# A GPU's takes no more than this beyond what the running requests could fill.
_MOST_SPARE_TOKENS = 1 << 18
# Two states are saved for each running sequence, and at least for this many. But past the first two
# they take no more than these bytes on the CPU, or this part of the room that a GPU has left.
_FEWEST_CHATS, _SAVED_BYTES, _SAVED_PART = 8, 1 << 30, 0.25


class Cache:
    """Blocks of keys and values, and slots of recurrent states. `tensors` has each model's.

    A GPU's is reserved once, since graphs hold its addresses.
    """

    def __init__(self, models: Sequence[Model], limits: Limits) -> None:
        self.models, self._limits = models, limits
        self.kind = self.kind_of(models)
        is_gpu = models[0].device.is_gpu
        self.can_grow = limits.cache_tokens is None and not is_gpu
        self._states = _states_of(models[0])  # a draft model has none
        slots = limits.max_num_seqs
        self.num_slots = min(slots, _FIRST_SLOTS) if self._states and not is_gpu else slots
        self.num_saved = self._count_saved() if self._states else 0
        self.num_blocks = blocks_for(limits.cache_tokens or _FIRST_TOKENS)
        if is_gpu and limits.cache_tokens is None:
            self.num_blocks = self._blocks_on_gpu()
        tensors = self._allocate(self.num_slots, self.num_blocks) if self.num_blocks else []
        self._saved = self._allocate(self.num_saved, 1) if tensors and self._states else []
        if not tensors or (self._states and not self._saved):
            raise MemoryError(
                f"a cache of {max(self.num_blocks, 1) * BLOCK_SIZE:,} tokens does not fit in "
                "memory: set a smaller num_cache_tokens or max_num_seqs"
            )
        self.tensors: list[Caches] = tensors

    @staticmethod
    def kind_of(models: Sequence[Model]) -> object:
        """Models of one kind can use the same cache."""
        return [(model.device, model.cache_shapes(1, 1)) for model in models]

    def has_blocks(self, count: int) -> bool:
        """It grows if it can: to twice its size, or failing that by an eighth more than `count`."""
        if count > self.num_blocks and self.can_grow:
            doubled = self.num_blocks << ((count - 1) // self.num_blocks).bit_length()
            for num_blocks in doubled, min(doubled, count + count // 8):
                if self._grow(self.num_slots, num_blocks):
                    break
        return count <= self.num_blocks

    def has_slots(self, count: int) -> bool:
        if self.num_slots < count <= self._limits.max_num_seqs:
            self._grow(min(2 * self.num_slots, self._limits.max_num_seqs), self.num_blocks)
        return count <= self.num_slots

    def save_state(self, slot: int, place: int) -> None:
        for live, saved in self._rows(slot, place):
            self.models[0].device.runtime.copy(saved, live)

    def restore_state(self, slot: int, place: int) -> None:
        for live, saved in self._rows(slot, place):
            self.models[0].device.runtime.copy(live, saved)

    def _rows(self, slot: int, place: int) -> Iterator[tuple[Tensor, Tensor]]:
        for layer, index in self._states:
            live, saved = self.tensors[0][layer][index], self._saved[0][layer][index]
            yield live[slot : slot + 1], saved[place : place + 1]

    def _grow(self, num_slots: int, num_blocks: int) -> bool:
        """The old tensors then leave room for the steps."""
        if not (larger := self._allocate(num_slots, num_blocks)):
            return False
        for new, old in zip(larger, self.tensors, strict=True):
            for layer in old:
                new[layer] = tuple(map(self._moved, old[layer], new[layer]))
        self.tensors, self.num_slots, self.num_blocks = larger, num_slots, num_blocks
        return True

    def _moved(self, old: Tensor, new: Tensor) -> Tensor:
        if new.shape == old.shape:
            return old
        self.models[0].device.runtime.copy(new, old)
        return new

    def _allocate(self, num_slots: int, num_blocks: int) -> list[Caches]:
        """Nothing, unless every rank has room."""
        try:
            tensors = [each.new_caches(num_slots, BLOCK_SIZE, num_blocks) for each in self.models]
        except self.models[0].device.out_of_memory:
            tensors = []
        return tensors if self.models[0].ranks.least(len(tensors)) else []

    def _count_saved(self) -> int:
        model, limits = self.models[0], self._limits
        room: float = _SAVED_BYTES
        if model.device.is_gpu:
            needed = self._bytes_of(self.num_slots, blocks_for(limits.cache_tokens or 0))
            room = (self._room_on_gpu() - needed) * _SAVED_PART
        wanted = 2 * max(limits.max_num_seqs, _FEWEST_CHATS)
        return model.ranks.least(min(wanted, max(int(room) // self._bytes_of(1, 0), 2)))

    def _blocks_on_gpu(self) -> int:
        model, limits = self.models[0], self._limits
        room = self._room_on_gpu() - self._bytes_of(self.num_slots + self.num_saved, 0)
        useful = limits.max_num_seqs * blocks_for(model.max_sequence_length)
        fitting = max(int(room), 0) // max(self._bytes_of(0, 1), 1)
        return model.ranks.least(min(fitting, useful + blocks_for(_MOST_SPARE_TOKENS)))

    def _room_on_gpu(self) -> float:
        return self.models[0].device.free_bytes() * self._limits.gpu_memory_utilization

    def _bytes_of(self, num_slots: int, num_blocks: int) -> int:
        return sum(
            math.prod(shape) * np.dtype(dtype).itemsize
            for model in self.models
            for layer in model.cache_shapes(num_slots, BLOCK_SIZE, num_blocks).values()
            for shape, dtype in layer
        )


def _states_of(model: Model) -> list[tuple[Any, int]]:
    """Each recurrent state's layer and its index there. Without blocks, all else is empty."""
    return [
        (layer, index)
        for layer, shapes in model.cache_shapes(1, BLOCK_SIZE, 0).items()
        for index, (shape, _) in enumerate(shapes)
        if math.prod(shape)
    ]
