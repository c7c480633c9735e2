"""A step's tokens, packed end to end. Prompts, decodes and drafts differ only in their lengths."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

from ._scheduler import Chunk
from ._staging import Field, Fields


def rounded(count: int) -> int:
    """Up to a power of two. Few shapes then occur, and each can have a graph."""
    return 1 << max(count - 1, 0).bit_length()


def table(rows: Sequence[Iterable[float]], code: str, height: int, width: int = 0) -> Field:
    """Rows of any lengths. The padding has every bit set, and as an id is -1, which is no token."""
    packed = [array(code, row) for row in rows]
    width = max(rounded(max(map(len, packed))), width)
    size = width * packed[0].itemsize
    data = b"".join([row.tobytes().ljust(size, b"\xff") for row in packed])
    return code, (height, width), data.ljust(height * size, b"\xff")


def pack(
    chunks: Sequence[Chunk],
    counts: Sequence[int],
    table_width: int | None,
    short_context: int | None,
) -> Fields:
    """The fields of a `Step`, and of `rebuild_padding` if only some rows are drawn from.

    Args:
        counts: How many of each chunk's last rows are.
        table_width: For a graph, the least width of the block tables. Every size is then rounded.
        short_context: The model's, if it has LongRoPE.
    """
    size = rounded if table_width else int
    ids, positions, lengths, past_lens, blocks = [], list[int](), [], [], {}
    for chunk in chunks:
        own, lease = chunk.ids(), chunk.sequence.lease
        ids += own
        positions += range(chunk.start, chunk.start + len(own))
        lengths.append(len(own))
        past_lens.append(chunk.start)
        blocks[lease.slot] = lease.blocks
    no_tokens, no_chunks = (
        [0] * (size(len(ids)) - len(ids)),
        [0] * (size(len(chunks)) - len(chunks)),
    )
    lengths += no_chunks
    lists = {
        "ids": ids + no_tokens,
        "positions": positions + no_tokens,
        "cu_seqlens": [0, *accumulate(lengths)],
        "slots": [*blocks] + [-1] * len(no_chunks),
        "past_lens": past_lens + no_chunks,
    }
    if short_context:
        shifts = [short_context * (len(c.sequence.tokens) > short_context) for c in chunks]
        rows = (
            range(s + c.start, s + c.start + len(c)) for s, c in zip(shifts, chunks, strict=True)
        )
        lists["rotary_rows"] = [*chain(*rows), *no_tokens]
    if 0 < (num_rows := sum(counts)) < len(ids):
        counts = [*counts, *no_chunks]
        owners = [place for place, count in enumerate(counts) for _ in range(count)]
        lists |= {
            "lengths": lengths,
            # A "prefill" keeps only its last row, and a decode all of its rows.
            "prefills": [
                length * (count == 1) for length, count in zip(lengths, counts, strict=True)
            ],
            "row_owners": owners + [-1] * (size(num_rows) - num_rows),
            "first_rows": [0, *accumulate(counts)],
        }
    fields: Fields = {name: ("i", (len(each),), array("i", each)) for name, each in lists.items()}
    by_slot = [blocks.get(slot, ()) for slot in range(max(blocks) + 1)]
    fields["block_tables"] = table(by_slot, "i", size(len(by_slot)), table_width or 0)
    return fields
