"""Arrays on an emulated GPU, which the public ops take like any other framework's."""

import contextlib
import math

import fastdeploy_emulator as native
import numpy as np

from fastdeploy import _dispatch
from fastdeploy._frameworks import Framework

# An H100, and a card without clusters that is small enough for grids to loop and tables to spill.
CARDS = {
    "hopper": {"multiprocessors": 132, "shared_bytes": 227 << 10, "has_clusters": True},
    "small": {"multiprocessors": 1, "shared_bytes": 48 << 10, "has_clusters": False},
}
DTYPES = ["bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


class EmulatedArray:
    """A NumPy array in the emulator's memory, or on the CPU if `card` is None."""

    def __init__(self, array, card):
        self.array, self.card = array, card
        self.shape, self.dtype = array.shape, array.dtype

    def __len__(self):
        return len(self.array)

    @classmethod
    def empty(cls, shape, dtype, card):
        if card is None:
            return cls(np.empty(shape, dtype), card)
        memory = native.Memory(math.prod(shape) * np.dtype(dtype).itemsize)
        return cls(np.frombuffer(memory, np.uint8).view(dtype).reshape(shape), card)

    @classmethod
    def of(cls, array, card):
        result = cls.empty(array.shape, array.dtype, card)
        result.array[...] = array
        return result

    def to_capsule(self):
        array = self.array
        strides = [stride // array.itemsize for stride in array.strides]
        gpu = -1 if self.card is None else list(CARDS).index(self.card)
        dtype = DTYPES.index(array.dtype.name)
        return native.to_capsule(array.ctypes.data, dtype, array.shape, strides, gpu)


@contextlib.contextmanager
def running_on(card):
    for name, value in CARDS[card].items():
        setattr(native.settings, name, value)
    yield


@contextlib.contextmanager
def counting():
    """Yields a dict that, on exit, holds the launches, syncs, bytes moved and widest grid."""
    counts = {}
    native.take_counts()
    yield counts
    counts.update(native.take_counts())


@contextlib.contextmanager
def capturing():
    native.settings.is_capturing = True
    try:
        yield
    finally:
        native.settings.is_capturing = False


_dispatch.bindings[EmulatedArray] = native.Binding(
    Framework(
        EmulatedArray,
        EmulatedArray.to_capsule,
        lambda shape, dtype, like: EmulatedArray.empty(shape, dtype, like.card),
        lambda like: 0,
        lambda: int(np.random.randint(2**31)),
    )
).call
