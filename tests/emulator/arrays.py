"""Arrays on an emulated GPU, which the public ops take like any other framework's."""

import contextlib
import functools
import math
from unittest import mock

import fastdeploy_emulator as native
import numpy as np

from fastdeploy._binding import dispatch
from fastdeploy._binding.frameworks import Framework

CARDS = ["hopper", "small"]  # by ordinal; emulator.h describes them
DTYPES = ["bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


class EmulatedArray:
    """A NumPy array on one of CARDS, or on the CPU if `card` is "pinned" or None."""

    def __init__(self, array, card):
        self.array, self.card = array, card
        self.shape, self.dtype = array.shape, array.dtype

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return EmulatedArray(self.array[index], self.card)

    def reshape(self, shape):
        reshaped = self.array.reshape(shape)
        assert np.may_share_memory(reshaped, self.array), "a copy would not be on the card"
        return EmulatedArray(reshaped, self.card)

    @classmethod
    def empty(cls, shape, dtype, card):
        if card is None:
            return cls(np.empty(shape, dtype), card)
        device = CARDS.index(card) if card in CARDS else native.PINNED
        memory = native.Memory(math.prod(shape) * np.dtype(dtype).itemsize, device)
        return cls(np.frombuffer(memory, np.uint8).view(dtype).reshape(shape), card)

    @classmethod
    def of(cls, array, card):
        result = cls.empty(array.shape, array.dtype, card)
        result.array[...] = array
        return result

    def to_capsule(self):
        array = self.array
        strides = [stride // array.itemsize for stride in array.strides]
        gpu = CARDS.index(self.card) if self.card in CARDS else -1
        dtype = DTYPES.index(array.dtype.name)
        return native.to_capsule(array.ctypes.data, dtype, array.shape, strides, gpu)


@contextlib.contextmanager
def settings(**values):
    """Changes fields of emulator.h's Settings for a while."""
    before = {name: getattr(native.settings, name) for name in values}
    for name, value in values.items():
        setattr(native.settings, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(native.settings, name, value)


@functools.cache
def warm_up():
    """The first use of a GPU allocates the flags through which kernels report bad contents."""
    runtime.wait(EmulatedArray.empty([1], np.int32, CARDS[0]))


@contextlib.contextmanager
def counting():
    """Yields a dict that, on exit, holds the fields of emulator.h's Counts."""
    counts = {}
    warm_up()
    native.take_counts()
    yield counts
    counts.update(native.take_counts())


def capturing():
    warm_up()
    return settings(is_capturing=True)


@contextlib.contextmanager
def graph(card):
    """Captures calls as a framework does, and yields the function that replays them."""
    captured, pool, empty = native.Graph(CARDS.index(card)), [], EmulatedArray.empty

    def from_pool(*args):
        pool.append(empty(*args))
        return pool[-1]

    def replay(_keeps_alive=pool):
        captured.replay()

    captured.begin()
    try:
        with capturing(), mock.patch.object(EmulatedArray, "empty", from_pool):
            yield replay
    finally:
        captured.end()


runtime = native.Binding(
    Framework(
        EmulatedArray,
        EmulatedArray.to_capsule,
        lambda shape, dtype, like: EmulatedArray.empty(shape, dtype, like.card),
        lambda like: native.current_stream(),
        lambda: int(np.random.randint(2**31)),
    )
)
dispatch.bindings[EmulatedArray] = runtime.call
