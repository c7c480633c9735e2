from collections.abc import Iterator

from ._types import Array


def packed_tokens(
    cu_seqlens: Array, slots: Array, past_lens: Array
) -> Iterator[tuple[int, int, int]]:
    """Yields the row, the slot and the position in its sequence of each token but padding."""
    bounds = cu_seqlens.ravel().tolist()
    for begin, end, slot, past in zip(
        bounds[:-1], bounds[1:], slots.ravel().tolist(), past_lens.ravel().tolist(), strict=True
    ):
        if slot >= 0:
            yield from ((row, slot, past + row - begin) for row in range(begin, end))
