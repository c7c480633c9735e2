"""The base of the op tests: run a call on a back end, and compare it with its NumPy reference."""

import contextlib
import functools
import hashlib
import inspect
import os
import unittest
from unittest import mock

import numpy as np

from fastdeploy import reference
from fastdeploy.ops.gpu import QuantizedWeight, embedding_gather
from tests.backends import BFLOAT16, Backend, all_backends, is_of_kind

FLOATS = [np.dtype(np.float32), np.dtype(np.float16), BFLOAT16]


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)


def strided(array):
    """The same values in every second element of a larger buffer, on each axis."""
    view = np.zeros([2 * size + 1 for size in array.shape], array.dtype)
    view = view[(slice(1, None, 2),) * array.ndim + (...,)]
    view[...] = array
    return view


def unaligned(array):
    """The same values, contiguous, one element past an aligned address."""
    view = np.zeros(array.size + 1, array.dtype)[1:].reshape(array.shape)
    view[...] = array
    return view


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array


LAYOUTS = [np.asarray, strided, unaligned, reversed_in_memory]


class OnCpu:
    """Marks an argument that stays on the CPU whatever the back end."""

    def __init__(self, array):
        self.array = array


def on_backends(*kinds):
    """Runs a test on each back end that is of one of these `kinds`, or on all."""

    def decorate(test):
        @functools.wraps(test)
        def run(self):
            names = [name for name in all_backends() if not kinds or is_of_kind(name, kinds)]
            if not names:
                self.skipTest(f"needs one of {kinds}")
            for name in names:
                self.backend = all_backends()[name]
                self.rng = np.random.default_rng(0)
                with self.subTest(backend=name), self.backend.active():
                    test(self)
                    self.assertEqual(self.take_report(), "")

        return run

    return decorate


# For a test of what a kernel computes. On the CPU, Paddle and PyTorch reach the very kernels that
# NumPy does, so they are left to the tests of how arguments and results pass through a binding.
on_kernels = on_backends("numpy", "emulator", "paddle-gpu", "torch-gpu")


def _host(value):
    return value.array if isinstance(value, OnCpu) else value


def result_dtype(op, arguments):
    """What `op` gives where its reference keeps float64: its input's dtype, or else float32."""
    first = _host(arguments.get(0, arguments.get(next(iter(inspect.signature(op).parameters)))))
    follows_input = isinstance(first, np.ndarray) and first.dtype in FLOATS
    follows_input &= not op.__name__.endswith(("logprobs", "moe_route"))
    return first.dtype if follows_input else np.dtype(np.float32)


def _digest(value):
    if not isinstance(value, np.ndarray):
        return repr(value)
    return value.shape, value.dtype.name, hashlib.sha1(value.tobytes()).digest()


def _with_one_nan(array):
    return (
        np.where(array != array, array.dtype.type(np.nan), array)
        if array.dtype in FLOATS
        else array
    )


class OpTest(unittest.TestCase):
    backend = Backend()  # until on_backends sets one

    def run(self, result=None):
        self.references = {}
        try:
            return super().run(result)
        finally:
            self.references.clear()

    def put(self, value):
        if isinstance(value, OnCpu):
            return self.backend.put(value.array, on_cpu=True)
        if isinstance(value, QuantizedWeight):
            return value.map(self.put)
        return self.backend.put(value) if isinstance(value, np.ndarray) else value

    def get(self, result):
        if isinstance(result, list | tuple):
            return getattr(type(result), "_make", type(result))(map(self.get, result))
        return result if isinstance(result, int | None) else self.backend.get(result)

    def call(self, op, *args, **kwargs):
        """Runs `op` on the back end's copies of NumPy arguments, and returns NumPy results."""
        kwargs = {name: self.put(value) for name, value in kwargs.items()}
        return self.get(op(*map(self.put, args), **kwargs))

    def assert_same(self, actual, expected, what="result", narrowed=np.float32, **tolerance):
        """Equal bit for bit, or within `rtol` and `atol` if either is given.

        The dtypes are equal too, but that with a tolerance an expected float64 means `narrowed`.
        """
        if isinstance(expected, int | None):
            return self.assertEqual(actual, expected, what)
        if isinstance(expected, list | tuple):
            for index, pair in enumerate(zip(actual, expected, strict=True)):
                self.assert_same(*pair, f"{what} {index}", narrowed, **tolerance)
            return
        self.assertEqual(actual.shape, expected.shape, what)
        is_approximate = tolerance and expected.dtype.kind not in "biu"
        is_wide = is_approximate and expected.dtype == np.float64
        self.assertEqual(actual.dtype, narrowed if is_wide else expected.dtype, what)
        if is_approximate:
            wide = [array.astype(np.float64) for array in (actual, expected)]
            return np.testing.assert_allclose(*wide, err_msg=what, **tolerance)
        if self.backend.is_card:  # its arithmetic gives one NaN, whatever went in
            actual, expected = map(_with_one_nan, (actual, expected))
        bits = [array.view(f"i{array.itemsize}") for array in (actual, expected)]
        np.testing.assert_array_equal(*bits, err_msg=what)

    def check(self, op, *args, tolerance=None, **kwargs):
        """Asserts that the results, and every argument afterwards, are the reference's."""
        values = dict(enumerate(args)) | kwargs
        arrays = [key for key, value in values.items() if isinstance(_host(value), np.ndarray)]
        ours = values | {key: self.put(values[key]) for key in arrays}

        def run(function, given):
            return function(*(given[i] for i in range(len(args))), **{k: given[k] for k in kwargs})

        # A test makes the same calls on each back end, and the reference is the slowest part.
        call = op.__name__, *((key, _digest(_host(value))) for key, value in values.items())
        if call not in self.references:
            theirs = values | {key: _host(values[key]).copy() for key in arrays}
            self.references[call] = run(getattr(reference, op.__name__), theirs), theirs
        expected, theirs = self.references[call]

        actual = self.get(run(op, ours))
        self.assert_same(actual, expected, "result", result_dtype(op, values), **(tolerance or {}))
        for key in arrays:
            self.assert_same(
                self.get(ours[key]), theirs[key], f"argument {key}", **(tolerance or {})
            )
        return actual

    def take_report(self):
        """The error that kernels have left for the next call on the back end's GPU, or ""."""
        if self.backend.is_gpu:
            table = self.put(f32([[0]]))
            self.get(table)  # which waits for them
            try:
                embedding_gather(self.put(i64([0])), table)
            except ValueError as error:
                return str(error)
        return ""

    @contextlib.contextmanager
    def assert_reported(self, argument):
        """Asserts that the kernels of the calls within report bad contents of `argument`."""
        yield
        self.assertRegex(self.take_report(), f"an earlier call .* bad value in {argument},")

    def assert_refused(self, error, pattern, op, *args, **kwargs):
        """Asserts that the call raises, with contents checked on a GPU too, and writes nothing."""
        placed = [self.put(value) for value in args]
        named = {name: self.put(value) for name, value in kwargs.items()}
        with (
            mock.patch.dict(os.environ, FASTDEPLOY_CHECK_INPUTS="1"),
            self.assertRaisesRegex(error, pattern),
        ):
            op(*placed, **named)
        for before, after in zip(
            [*args, *kwargs.values()], [*placed, *named.values()], strict=True
        ):
            if isinstance(_host(before), np.ndarray):
                self.assert_same(self.get(after), _host(before), "an argument of a refused call")
