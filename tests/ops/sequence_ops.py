"""The tests that every op on packed sequences with state slots must pass."""

import contextlib
import itertools
import tempfile

import ml_dtypes
import numpy as np

from fastdeploy import reference
from tests.parity import FLOATS, LAYOUTS, i32, i64, on_backends

SLOTS = 6


def tolerance(dtype):
    """Float32's arithmetic on values near 1, and one rounding of the result to `dtype`."""
    return {"rtol": 1e-5 + float(ml_dtypes.finfo(dtype).eps) / 2, "atol": 1e-5}


def sequences(lengths, slots, past_lens):
    offsets = i32([0, *itertools.accumulate(lengths)])
    return {"cu_seqlens": offsets, "slots": i32(slots), "past_lens": i32(past_lens)}


def as_columns(arrays):
    """The same values as neighbouring column slices of one projection."""
    flat = [array.reshape(len(array), -1) for array in arrays]
    ends = np.cumsum([array.shape[1] for array in flat])
    parts = np.split(np.hstack(flat), ends[:-1], axis=1)
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


class SequenceOpTests:
    """A subclass names its `op` and its `packed` and `states` arguments, and has a `make` that
    returns random float arguments for so many tokens and SLOTS slots."""

    def normal(self, *shape, dtype=np.float32, scale=1.0):
        return (scale * self.rng.standard_normal(shape)).astype(dtype)

    def run_op(self, arguments):
        """Returns the result, and the states afterwards by name."""
        placed = {name: self.put(value) for name, value in arguments.items()}
        out = self.get(self.op(**placed))
        return out, {name: self.get(placed[name]) for name in self.states}

    def check_op(self, arguments):
        """Compares with the reference. The tolerance of a float32 state is float32's."""
        theirs = arguments | {name: arguments[name].copy() for name in self.states}
        expected = getattr(reference, self.op.__name__)(**theirs)
        out, states = self.run_op(arguments)
        dtype = arguments[self.packed[0]].dtype
        self.assert_same(out, expected, narrowed=dtype, **tolerance(dtype))
        for name in self.states:
            allowed = {} if self.states_are_copies else tolerance(np.float32)
            self.assert_same(states[name], theirs[name], name, **allowed)
        return out

    def mixed_batch(self, dtype=np.float32, **sizes):
        """A decode, an empty sequence, a prefill, padding, a later chunk and a short prefill."""
        batch = sequences([1, 0, 19, 2, 5, 2], [4, 4, 0, -1, 5, 2], [9, 0, 0, 3, 2, 0])
        return self.make(29, dtype, **sizes) | batch

    def rows(self, arguments, rows):
        return arguments | {name: arguments[name][rows] for name in self.packed}

    @on_backends()
    def test_dtypes_and_layouts(self):
        for dtype, layout in itertools.product(FLOATS, LAYOUTS):
            self.check_op({name: layout(array) for name, array in self.mixed_batch(dtype).items()})

    @on_backends()
    def test_sizes(self):
        for sizes, dtype in zip(self.sizes, itertools.cycle(FLOATS)):
            with self.subTest(**sizes):
                batch = sequences([1, 3, 1], [4, 0, 1], [9, 0, 2])
                self.check_op(self.make(5, np.float32, **sizes) | batch)
                self.check_op(self.mixed_batch(dtype, **sizes))

    @on_backends()
    def test_columns_of_one_projection(self):
        arguments = self.mixed_batch()
        columns = as_columns([arguments[name] for name in self.packed] + [self.normal(29, 3)])
        self.check_op(arguments | dict(zip(self.packed, columns, strict=False)))

    @on_backends()
    def test_long_sequences_between_short_ones(self):
        batch = sequences([3, 131, 1, 70, 65], [1, 3, 5, -7, 0], [0, 0, 64, 0, 63])
        self.check_op(self.make(270) | {name: i64(array) for name, array in batch.items()})

    @on_backends("numpy", "paddle", "torch")
    def test_a_real_models_size(self):
        batch = sequences([1, 150, 1], [1, 3, 0], [140, 0, 1])
        self.check_op(self.make(152, **self.real_size) | batch)

    @on_backends()
    def test_chunks_and_neighbours_change_no_bit(self):
        for dtype in FLOATS:
            arguments = self.make(90, dtype)
            whole, states = self.run_op(arguments | sequences([90], [2], [0]))
            for begin, end in itertools.pairwise([0, 1, 3, 4, 70, 71, 90]):
                chunk = self.rows(arguments, [7, 8, 9, *range(begin, end), 5])
                batch = sequences([3, end - begin, 1], [0, 2, 1], [4, begin, 0])
                out, written = self.run_op(chunk | batch)
                arguments |= written
                self.assert_same(out[3:-1], whole[begin:end])
            for name in self.states:
                self.assert_same(arguments[name][2], states[name][2], name)

    @on_backends()
    def test_a_reused_slot_leaks_nothing(self):
        arguments = self.make(4) | sequences([1, 3], [1, 0], [0, 0])
        spoiled = {name: np.full_like(arguments[name], np.nan) for name in self.states}
        self.assert_same(self.run_op(arguments | spoiled)[0], self.run_op(arguments)[0])

    @on_backends()
    def test_a_nan_reaches_no_earlier_token_or_other_sequence(self):
        arguments = self.make(9) | sequences([6, 3], [1, 0], [2, 1])
        clean = self.run_op(arguments)[0]
        for name in self.packed:
            spoiled = arguments[name].copy()
            spoiled[4] = np.nan
            out = self.run_op(arguments | {name: spoiled})[0]
            self.assertTrue(np.isnan(out[4]).all(), name)
            self.assert_same(out[[0, 1, 2, 3, 6, 7, 8]], clean[[0, 1, 2, 3, 6, 7, 8]], name)

    @on_backends()
    def test_rows_outside_every_sequence_give_zeros(self):
        batch = sequences([2], [3], [1]) | {"cu_seqlens": i32([70, 72])}
        out = self.check_op(self.make(150) | batch)
        self.assertEqual(np.unique(out.nonzero()[0]).tolist(), [70, 71])

    @on_backends()
    def test_empty_steps_touch_no_state(self):
        for tokens, batch in itertools.product(
            [0, 2], [sequences([], [], []), sequences([0, 0], [1, 1], [0, 5])]
        ):
            arguments = self.make(tokens) | batch
            out, states = self.run_op(arguments)
            self.assert_same(out, np.zeros_like(arguments[self.packed[0]]))
            for name in self.states:
                self.assert_same(states[name], arguments[name], name)

    def test_a_slot_past_32_bits_of_offset(self):
        self.rng = np.random.default_rng(0)
        small = self.make(3) | sequences([3], [0], [0])
        slot = 2**32 // small[self.states[0]][0].size + 1
        with contextlib.ExitStack() as files:
            # The files are sparse, so only the last slot takes any room.
            large = {
                name: np.memmap(
                    files.enter_context(tempfile.TemporaryFile()),
                    np.float32,
                    shape=(slot + 1, *small[name].shape[1:]),
                )
                for name in self.states
            }
            for name in self.states:
                large[name][slot] = small[name][0]
            self.assert_same(self.op(**small | large | {"slots": i32([slot])}), self.op(**small))
            for name in self.states:
                self.assert_same(large[name][slot], small[name][0], name)

    def assert_bad(self, error, message, arguments):
        self.assert_refused(error, f"{self.op.__name__}: {message}", self.op, **arguments)

    @on_backends()
    def test_bad_sequences(self):
        arguments = self.make(5) | sequences([2, 3], [0, 1], [0, 0])
        for name, value, message in [
            ("cu_seqlens", [0, 2, 6], "is 6 in row 2, but . has 5 rows"),
            ("cu_seqlens", [-1, 2, 5], "is -1 in row 0"),
            ("cu_seqlens", [0, 4, 3], "falls from 4 to 3 in row 2"),
            ("cu_seqlens", [], r"must have shape \[1 or more\], got \[0\]"),
            ("slots", [0, SLOTS], f"is 6 in row 1, but {self.states[0]} has 6 slots"),
            ("slots", [3, 3], "gives slot 3 to both row 0 and row 1"),
            ("slots", [0], r"must have shape \[2\], got \[1\]"),
            ("past_lens", [0, -1], "must be 0 or more, got -1 in row 1"),
            ("past_lens", [0, 0, 0], r"must have shape \[2\], got \[3\]"),
        ]:
            self.assert_bad(ValueError, f"{name} {message}", arguments | {name: i32(value)})
        bad = arguments | {"slots": self.normal(2)}
        self.assert_bad(TypeError, "slots must have dtype int32 or int64", bad)

    @on_backends("emulator", "paddle-gpu", "torch-gpu")
    def test_unchecked_bad_sequences_count_as_padding_and_are_reported(self):
        arguments = self.make(5) | sequences([2, 3], [0, 1], [0, 0])
        expected, expected_states = self.run_op(arguments | {"slots": i32([0, -1])})
        for change in [
            {"cu_seqlens": i64([0, 2, 2**63 - 1])},
            {"slots": i64([0, 2**32 + 1])},
            {"slots": i32([0, SLOTS])},
            {"past_lens": i64([0, -1])},
            {"past_lens": i64([0, 2**63 - 1])},
        ]:
            with self.assert_reported(*change):
                out, states = self.run_op(arguments | change)
            self.assert_same([out, *states.values()], [expected, *expected_states.values()])

    @on_backends("emulator")
    def test_any_contents_stay_inside_the_tensors(self):
        """The emulator raises on a stray access. Slot 5 is never named, so must stay as it was."""
        arguments = self.make(40)
        values = [-(2**63), -1, 0, 0, 1, 2, 3, 33, 39, 40, 41, 2**31, 2**63 - 1]
        for _ in range(25):
            batch = self.rng.choice(i64(values), (3, 5))
            _, states = self.run_op(
                arguments
                | {"cu_seqlens": batch[0], "slots": batch[1, 1:], "past_lens": batch[2, 1:]}
            )
            self.take_report()
            for name in self.states:
                self.assert_same(states[name][5], arguments[name][5], name)
