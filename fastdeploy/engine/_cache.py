"""The memory in which a loop's models remember their sequences, and how large it is."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..network import Caches, Model
from ._blocks import BLOCK_SIZE, blocks_for
from ._limits import Limits

# Where no size is set, the CPU's cache starts at these. It keeps as many tokens of past requests.
_FIRST_TOKENS, _FIRST_SLOTS = 4096, 8
# A GPU's takes no more than this beyond what the running requests could fill.
_MOST_SPARE_TOKENS = 1 << 18


class Cache:
    """Blocks of keys and values, and slots of recurrent states. `tensors` has each model's.

    A GPU's is reserved once, since graphs hold its addresses.
    """

    def __init__(self, models: Sequence[Model], limits: Limits) -> None:
        self.models, self._limits = models, limits
        self.kind = self.kind_of(models)
        is_gpu = models[0].device.is_gpu
        self.can_grow = limits.cache_tokens is None and not is_gpu
        has_states = not models[0].can_rewind
        slots = limits.max_num_seqs
        self.num_slots = min(slots, _FIRST_SLOTS) if has_states and not is_gpu else slots
        self.num_blocks = blocks_for(limits.cache_tokens or _FIRST_TOKENS)
        if is_gpu and limits.cache_tokens is None:
            self.num_blocks = self._blocks_on_gpu()
        if not self.num_blocks or not (tensors := self._allocate(self.num_slots, self.num_blocks)):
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

    def _grow(self, num_slots: int, num_blocks: int) -> bool:
        """The old tensors then leave room for the steps."""
        if not (larger := self._allocate(num_slots, num_blocks)):
            return False
        for model, new, old in zip(self.models, larger, self.tensors, strict=True):
            for layer in old:
                if new[layer][0].shape == old[layer][0].shape:
                    new[layer] = old[layer]
                    continue
                for target, source in zip(new[layer], old[layer], strict=True):
                    model.device.runtime.copy(target, source)
        self.tensors, self.num_slots, self.num_blocks = larger, num_slots, num_blocks
        return True

    def _allocate(self, num_slots: int, num_blocks: int) -> list[Caches]:
        """Nothing, unless every rank has room."""
        try:
            tensors = [each.new_caches(num_slots, BLOCK_SIZE, num_blocks) for each in self.models]
        except self.models[0].device.out_of_memory:
            tensors = []
        return tensors if self.models[0].ranks.least(len(tensors)) else []

    def _blocks_on_gpu(self) -> int:
        model, limits = self.models[0], self._limits
        for_states = self._bytes_of(0)
        room = model.device.free_bytes() * limits.gpu_memory_utilization - for_states
        useful = limits.max_num_seqs * blocks_for(model.max_sequence_length)
        fitting = max(int(room), 0) // max(self._bytes_of(1) - for_states, 1)
        return model.ranks.least(min(fitting, useful + blocks_for(_MOST_SPARE_TOKENS)))

    def _bytes_of(self, num_blocks: int) -> int:
        return sum(
            math.prod(shape) * np.dtype(dtype).itemsize
            for model in self.models
            for layer in model.cache_shapes(self.num_slots, BLOCK_SIZE, num_blocks).values()
            for shape, dtype in layer
        )
