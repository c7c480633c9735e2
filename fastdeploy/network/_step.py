"""What the layers need to know about the packed tokens of one forward pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from .._binding import Tensor
from ..devices import Device

if TYPE_CHECKING:
    from ._branch import Branch

# A layer's place, counted from 1. A second branch that remembers something adds its `key`.
CacheKey: TypeAlias = int | tuple[int, str]
# Attention's keys and values, or a recurrent branch's two states. The first dimension of each is
# the slot, or for paged keys and values the block.
Caches: TypeAlias = dict[CacheKey, tuple[Tensor, ...]]


@dataclass
class Step:
    """T tokens of B sequences, end to end. Prefill and decode differ only in these lengths."""

    device: Device
    caches: Caches
    positions: Tensor  # [T]
    cu_seqlens: Tensor  # int32 [B + 1], where each sequence starts
    slots: Tensor  # int32 [B], each sequence's place in the caches; a negative one is padding
    past_lens: Tensor  # int32 [B], the tokens that its slot holds; 0 starts it afresh
    block_tables: Tensor | None = None  # int32 [slots, N], if keys and values are paged
    # [T], with LongRoPE: the positions, plus the model's `short_context` in a sequence past that.
    rotary_rows: Tensor | None = None
    # Attends in place of the kernel, from (the attention part, its queries, this step).
    attend_with_mask: Callable[..., Tensor] | None = None

    # The decoder fills these in: each kind of rotation's cosines and sines, and the layer's place.
    rotations: dict[str | None, tuple[Tensor, Tensor]] = field(default_factory=dict)
    layer: int = 0

    def cache_of(self, branch: Branch) -> tuple[Tensor, ...]:
        return self.caches[branch.cache_key(self.layer)]

    @property
    def sequences(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.cu_seqlens, self.slots, self.past_lens
