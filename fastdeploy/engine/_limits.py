"""The options of `LLM` that shape an engine."""

from __future__ import annotations

from dataclasses import dataclass

from .._checks import check_int, check_real
from ._blocks import BLOCK_SIZE

_MOST_DRAFT_TOKENS = 32


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    num_draft_tokens: int
    num_cache_tokens: int | None
    enable_prefix_caching: bool
    gpu_memory_utilization: float
    batch_invariant: bool
    enforce_eager: bool

    def __post_init__(self) -> None:
        check_int("max_num_seqs", self.max_num_seqs, 1)
        check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_int("num_draft_tokens", self.num_draft_tokens, 0, _MOST_DRAFT_TOKENS)
        check_real("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1)
        if self.num_cache_tokens is not None:
            check_int("num_cache_tokens", self.num_cache_tokens, BLOCK_SIZE, 2**31)

    @property
    def cache_tokens(self) -> int | None:
        """In whole blocks."""
        return self.num_cache_tokens and self.num_cache_tokens // BLOCK_SIZE * BLOCK_SIZE
