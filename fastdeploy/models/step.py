"""What the layers need to know about the packed tokens of one forward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from .._binding import Tensor

# By layer number: attention's keys and values, or a mixer's convolution and scan states. The first
# dimension of each is the slot, or for paged keys and values the block.
Caches: TypeAlias = dict[int, tuple[Tensor, Tensor]]


@dataclass
class Step:
    """T tokens of B sequences, end to end. Prefill and decode differ only in these lengths."""

    positions: Tensor  # [T]
    cu_seqlens: Tensor  # int32 [B + 1], where each sequence starts
    slots: Tensor  # int32 [B], each sequence's place in the caches
    past_lens: Tensor  # int32 [B], the tokens that its slot holds; 0 starts it afresh
    caches: Caches
    block_tables: Tensor | None = None  # int32 [slots, N], if keys and values are paged
    # For sequences of one length s: bool [B, 1 or heads, s, keys], True where a key is hidden,
    # later keys included. None is plain causal attention.
    hidden_keys: Tensor | None = None
    # The cosines and sines of the positions' rotary angles. The decoder fills them in.
    rotation: tuple[Tensor | None, Tensor | None] = None, None
