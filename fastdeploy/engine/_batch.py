"""A step's tokens, packed end to end. Prompts, decodes and drafts differ only in their lengths."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from .._binding import Tensor
from ..models.step import Caches, Step
from ..ops.gpu import rebuild_padding
from ._scheduler import Chunk
from ._upload import padded, upload, vector


class Batch:
    def __init__(self, chunks: Sequence[Chunk], caches: Caches) -> None:
        ids = [chunk.ids() for chunk in chunks]
        self._lengths = [len(each) for each in ids]
        self.starts = [0, *accumulate(self._lengths)]
        self.ids = vector([token for each in ids for token in each], "int64")

        positions = [p for c in chunks for p in range(c.start, c.end + len(c.drafts))]
        blocks = {chunk.sequence.lease.slot: chunk.sequence.lease.blocks for chunk in chunks}
        tables = padded([blocks.get(slot, ()) for slot in range(max(blocks) + 1)], "int32")
        self.step = Step(
            positions=vector(positions, "int32"),
            cu_seqlens=vector(self.starts, "int32"),
            slots=vector(list(blocks), "int32"),
            past_lens=vector([chunk.start for chunk in chunks], "int32"),
            caches=caches,
            block_tables=upload(tables),
        )

    def rows_to_draw_from(self, hidden: Tensor, counts: Sequence[int]) -> Tensor:
        """The last `counts[b]` rows of each chunk, so that the head sees no others."""
        if sum(counts) == self.starts[-1]:
            return hidden
        # rebuild_padding takes a chunk's rows from the end of its "prompt" on.
        prompts = [length - count + 1 for length, count in zip(self._lengths, counts, strict=True)]
        width, firsts = max(self._lengths), accumulate(counts, initial=0)
        offsets = [
            place * width - first
            for place, (count, first) in enumerate(zip(counts, firsts, strict=False))
            for _ in range(count)
        ]
        return rebuild_padding(
            hidden,
            self.step.cu_seqlens,
            vector(self._lengths, "int32"),
            self.step.past_lens,
            vector(prompts, "int32"),
            vector(offsets, "int32"),
            width,
            num_tokens=len(offsets),
        )
