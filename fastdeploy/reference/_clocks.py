"""The exponential clocks that decide the sampler's race."""

import numpy as np

from ._types import Array

_TILE = 64
_WORD = 2**32


def philox(counter: list[Array | int], key: int) -> list[Array]:
    """Philox4x32-10 of four 32-bit counter words, which broadcast, and a 64-bit key."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    word = np.uint64(_WORD)
    for step in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        key_low = np.uint64((key + step * 0x9E3779B9) % _WORD)
        key_high = np.uint64((key // _WORD + step * 0xBB67AE85) % _WORD)
        a, b, c, d = (
            second // word ^ b ^ key_low,
            second % word,
            first // word ^ d ^ key_high,
            first % word,
        )
    return [a, b, c, d]


def clocks(ids: Array, seed: int, position: int, stream: int) -> Array:
    """Each id's clock. A tile of 64 ids draws its least; the others add a draw of their own."""

    def draw(index: Array) -> tuple[Array, Array]:
        first, second, _, _ = philox([index, stream, position % _WORD, position // _WORD], seed)
        return -np.log1p(-(first + 0.5) / _WORD), second.astype(np.int64)

    of_tile, holder = draw(ids // _TILE)
    own, _ = draw(2**22 + ids)
    return of_tile / _TILE + np.where(ids % _TILE == holder % _TILE, 0, own)


def uniform(index: int, seed: int, position: int, stream: int) -> float:
    """One of a few numbers in (0, 1] that are independent of the clocks."""
    counter: list[Array | int] = [
        2**23 + index,
        stream,
        position % _WORD,
        position // _WORD % _WORD,
    ]
    return (int(philox(counter, seed % 2**64)[0]) // 2**8 + 1) / 2**24
