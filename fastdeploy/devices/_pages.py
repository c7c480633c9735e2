"""CPU arrays on pages of our own, which take no memory until they are written, and go back to the
system with their arrays."""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SHELF_BYTES, _LINE_BYTES = 32 << 20, 64
# Each thread fills a shelf of its own: a weak reference to it, and the bytes that it has given.
_filling = threading.local()


def mapped(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros."""
    if (size := _bytes_of(shape, dtype)) < 16 * mmap.PAGESIZE:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, _map(size))


def on_huge_pages(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros, for weights. Most are smaller than a huge page, so they share shelves."""
    if (size := _bytes_of(shape, dtype)) < mmap.PAGESIZE * 4:
        return np.zeros(shape, dtype)
    if size > _SHELF_BYTES // 4:
        return np.ndarray(shape, dtype, _map(size, huge_pages=True))
    reference, used = getattr(_filling, "shelf", (None, 0))
    shelf = reference and reference()
    if shelf is None or used + size > _SHELF_BYTES:
        shelf, used = _map(_SHELF_BYTES, huge_pages=True), 0
    _filling.shelf = weakref.ref(shelf), used + size + -size % _LINE_BYTES
    return np.ndarray(shape, dtype, shelf, used)


def _bytes_of(shape: Sequence[int], dtype: DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _map(size: int, *, huge_pages: bool = False) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot get {size:,} bytes: {error}") from None
    if huge_pages:
        with contextlib.suppress(OSError):  # the kernel may have none
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
