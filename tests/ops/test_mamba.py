import itertools
import math
import os
from unittest import mock

import numpy as np

from fastdeploy.ops.gpu import causal_conv1d, gated_delta_rule, gated_rms_norm, selective_scan
from tests.ops.sequence_ops import SLOTS, SequenceOpTests, as_columns, sequences, tolerance
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i64, on_backends


class CausalConv1dTest(SequenceOpTests, OpTest):
    op = staticmethod(causal_conv1d)
    packed, states, states_are_copies = ("x",), ("state",), True
    sizes = tuple(
        {"channels": channels, "taps": taps}
        for channels, taps in [(1, 4), (16, 1), (33, 2), (530, 3), (7, 5), (130, 16), (0, 4)]
    )
    real_size = {"channels": 1792}  # noqa: RUF012

    def make(self, tokens, dtype=np.float32, channels=37, taps=4):
        return {
            "x": self.normal(tokens, channels, dtype=dtype),
            "weight": self.normal(channels, taps, dtype=dtype),
            "bias": self.normal(channels),
            "state": self.normal(SLOTS, channels, taps - 1, dtype=dtype),
        }

    @on_backends()
    def test_without_bias_or_silu(self):
        self.check_op(self.mixed_batch() | {"bias": None})
        self.check_op(self.mixed_batch() | {"silu": False})

    @on_backends()
    def test_the_most_taps_across_pieces(self):
        batch = sequences([31, 66, 33, 14], [0, 1, 2, 3], [0, 3, 20, 20])
        self.check_op(self.make(144, taps=16) | batch)

    @on_backends()
    def test_a_new_prompt_ignores_its_slot(self):
        taps = {"weight": np.ones((1, 4), np.float32), "bias": None, "silu": False}
        state = {"state": np.full((1, 1, 3), 9, np.float32)}
        for past, (x, expected) in enumerate([(2, 2), (3, 5)]):
            out, state = self.run_op({"x": f32([[x]])} | taps | state | sequences([1], [0], [past]))
            self.assertEqual(out.item(), expected)

    @on_backends()
    def test_silu_over_the_whole_range(self):
        x = f32([[*np.linspace(-80, 80, 1001), 0, 1e-30, -200, 200, -3e38, 3e38]])
        arguments = self.make(1, channels=x.size, taps=1) | sequences([1], [0], [0])
        arguments |= {"x": x, "weight": np.ones((x.size, 1), np.float32), "bias": None}
        self.check(causal_conv1d, **arguments, tolerance={"rtol": 1e-5, "atol": 1e-40})

    @on_backends()
    def test_bad_arguments(self):
        good = self.mixed_batch()
        for error, name, value, message in [
            (ValueError, "x", good["x"][0], r"must have shape \[any, any\]"),
            (ValueError, "weight", self.normal(37, 17), r"must have shape \[37, 1 to 16\]"),
            (ValueError, "bias", self.normal(36), r"must have shape \[37\], got \[36\]"),
            (ValueError, "state", self.normal(6, 37, 4), r"must have shape \[any, 37, 3\]"),
            (
                TypeError,
                "state",
                good["state"].astype("f2"),
                "must have dtype float32, got float16",
            ),
        ]:
            self.assert_bad(error, f"{name} {message}", good | {name: value})


class SelectiveScanTest(SequenceOpTests, OpTest):
    op = staticmethod(selective_scan)
    packed, states, states_are_copies = ("x", "dt", "B", "C"), ("state",), False
    sizes = tuple(
        dict(zip(["heads", "groups", "head_size", "state_size"], sizes, strict=True))
        for sizes in [
            (1, 1, 1, 1),
            (6, 3, 5, 7),
            (2, 2, 64, 128),
            (1, 1, 33, 132),
            (2, 1, 16, 256),
            (1, 1, 9, 255),
            (0, 1, 4, 4),
            (2, 1, 0, 4),
        ]
    )
    real_size = {"heads": 8, "groups": 2, "head_size": 64, "state_size": 128}  # noqa: RUF012

    def make(self, tokens, dtype=np.float32, heads=4, groups=2, head_size=16, state_size=16):
        return {
            "x": self.normal(tokens, heads, head_size, dtype=dtype),
            "dt": self.normal(tokens, heads, dtype=dtype),
            "A": -np.exp(self.normal(heads)),
            "B": self.normal(tokens, groups, state_size, dtype=dtype),
            "C": self.normal(tokens, groups, state_size, dtype=dtype, scale=state_size**-0.5),
            "D": self.normal(heads),
            "dt_bias": self.normal(heads) - 2,
            "state": self.normal(SLOTS, heads, head_size, state_size),
        }

    def scalar_scan(self, x, dt, rate, start, batch, **limits):
        """A scan in which each head has one number of state, and B = C = 1."""
        tokens, heads = x.shape
        ones, zeros = np.ones((tokens, 1, 1), np.float32), np.zeros(heads, np.float32)
        arguments = {"x": x[..., None], "dt": dt, "A": zeros + rate, "B": ones, "C": ones}
        state = np.full((1, heads, 1, 1), start, np.float32)
        arguments |= {"D": zeros, "dt_bias": zeros, "state": state}
        out, states = self.run_op(arguments | batch | limits)
        return out[..., 0], states["state"].ravel()

    @on_backends()
    def test_step_limits(self):
        self.check_op(self.mixed_batch() | {"dt_min": 0.1, "dt_max": 0.3})

    @on_backends()
    def test_padded_tokens_do_not_advance_the_state(self):
        x, batch = f32([[1], [0], [0]]), sequences([1], [0], [1])
        out, state = self.scalar_scan(x, x, math.log(0.5), 4, batch, dt_min=1, dt_max=1)
        np.testing.assert_allclose([*out.ravel(), *state], [3, 0, 0, 3], rtol=1e-6)

    @on_backends()
    def test_softplus_and_decay_keep_their_relative_accuracy(self):
        dt, batch = f32([[*np.linspace(-80, 80, 81), 0.3, -1e-3, 1e4]]), sequences([1], [0], [1])
        steps = np.logaddexp(0, dt[0].astype(np.float64))
        _, state = self.scalar_scan(np.ones_like(dt), dt, 0, 0, batch)
        np.testing.assert_allclose(state, steps, rtol=1e-6)
        _, state = self.scalar_scan(np.zeros_like(dt), dt, -1, 1, batch)
        np.testing.assert_allclose(state, np.exp(-steps), rtol=1e-6)

    @on_backends("emulator")
    def test_decode_moves_little_but_the_state(self):
        arguments = self.make(3, FLOATS[1], heads=4, groups=1, head_size=64, state_size=128)
        with self.backend.emulator.counting() as counts:
            self.run_op(arguments | sequences([1, 1, 1], [0, 5, 2], [1, 1, 1]))
        state_bytes = arguments["state"][:3].nbytes
        self.assertEqual((counts["launches"], counts["syncs"]), (1, 0))
        self.assertEqual(counts["stored_bytes"], state_bytes + arguments["x"].nbytes)
        # Each thread counts its own loads of offsets and slots, which a warp shares.
        self.assertLess(counts["loaded_bytes"], 1.25 * state_bytes)

    def long_memory(self, tokens, *args, **sizes):
        """A state that decays slowly, so that a wrong one shows many chunks later."""
        arguments = self.make(tokens, *args, **sizes)
        return arguments | {"A": arguments["A"] / 20}

    @on_backends()
    def test_chunks_of_any_size(self):
        batch = sequences([3, 41, 1, 9, 0, 20], [1, 3, 5, -7, 2, 0], [0, 0, 64, 0, 0, 63])
        for size, dtype in zip([1, 4, 10, 20, 40, 2**62], itertools.cycle(FLOATS)):
            with self.subTest(chunk_size=size):
                self.check_op(self.long_memory(77, dtype, heads=2) | batch | {"chunk_size": size})

    @on_backends()
    def test_chunks_of_any_shape_of_state(self):
        batch = sequences([1, 7], [4, 0], [9, 2]) | {"chunk_size": 2}
        for sizes, layout in zip(self.sizes, itertools.cycle(LAYOUTS)):
            with self.subTest(**sizes):
                arguments = self.long_memory(8, **sizes)
                self.check_op({name: layout(array) for name, array in arguments.items()} | batch)
        self.check_op(self.long_memory(8, heads=2, head_size=40, state_size=256) | batch)

    @on_backends()
    def test_chunks_do_not_depend_on_the_batch(self):
        arguments = self.long_memory(30, heads=2) | {"chunk_size": 7}
        alone, states = self.run_op(arguments | sequences([30], [2], [1]))
        crowd = self.rows(arguments, [*range(9), *range(30), 5])
        crowd["x"][[0, -1]] = np.nan
        out, written = self.run_op(crowd | sequences([9, 30, 1], [0, 2, 1], [4, 1, 0]))
        self.assert_same([out[9:-1], written["state"][2]], [alone, states["state"][2]])

    @on_backends("emulator")
    def test_chunks_run_side_by_side_unless_plain_kernels_are_forced(self):
        arguments = self.make(128, heads=1, groups=1) | sequences([128], [0], [0])
        in_order = self.run_op(arguments)[0]
        # A block meets two barriers for each 16 tokens that it walks.
        for setting, launches, barriers in [("0", 3, 2), ("1", 1, 16)]:
            with mock.patch.dict(os.environ, FASTDEPLOY_PLAIN_KERNELS=setting):
                with self.backend.emulator.counting() as counts:
                    out = self.run_op(arguments | {"chunk_size": 16})[0]
                found = counts["launches"], counts["barriers"], counts["syncs"]
                self.assertEqual(found, (launches, barriers, 0))
        self.assert_same(out, in_order)

    @on_backends("emulator")
    def test_chunks_of_any_contents_stay_inside_the_tensors(self):
        arguments = self.make(20, heads=1, groups=1) | {"chunk_size": 3}
        for _ in range(25):
            offsets = self.rng.choice(i64([-(2**63), -1, 0, 1, 7, 12, 19, 20, 21, 2**63 - 1]), 5)
            batch = sequences([], [0, 1, 1, SLOTS], [0, 1, 2, 3]) | {"cu_seqlens": offsets}
            states = self.run_op(arguments | batch)[1]
            self.assertIn("bad value", self.take_report())
            self.assert_same(states["state"][2:], arguments["state"][2:])

    @on_backends()
    def test_bad_arguments(self):
        good = self.mixed_batch()
        message = "chunk_size must be 1 or more, got 0"
        self.assert_refused(ValueError, message, selective_scan, **good, chunk_size=0)
        for error, name, value, message in [
            (ValueError, "dt", self.normal(29, 3), r"must have shape \[29, 4\], got \[29, 3\]"),
            (ValueError, "A", self.normal(4, 16), r"must have shape \[4, 1\]"),
            (
                ValueError,
                "B",
                self.normal(29, 3, 16),
                "has 3 groups, which must divide x's 4 heads",
            ),
            (ValueError, "B", self.normal(29, 2, 257), r".* \[29, 1 or more, 1 to 256\]"),
            (ValueError, "C", self.normal(29, 1, 16), r"must have shape \[29, 2, 16\]"),
            (TypeError, "C", good["C"].astype("f2"), "must have dtype float32, got float16"),
            (TypeError, "state", good["state"].astype("f2"), "must have dtype float32"),
            (ValueError, "state", good["state"][:, :3], r"must have shape \[any, 4, 16, 16\]"),
            (ValueError, "dt_min", math.nan, "must be at most dt_max"),
        ]:
            self.assert_bad(error, f"{name} {message}", good | {name: value})
        limits = {"dt_min": 2, "dt_max": 1}
        self.assert_bad(ValueError, "dt_min must be at most dt_max, got 2 and 1", good | limits)


class GatedDeltaRuleTest(SequenceOpTests, OpTest):
    op = staticmethod(gated_delta_rule)
    packed, states, states_are_copies = ("v", "q", "k", "dt", "beta"), ("state",), False
    sizes = tuple(
        dict(zip(["heads", "key_heads", "key_size", "value_size"], sizes, strict=True))
        for sizes in [
            (1, 1, 1, 1),
            (6, 3, 7, 5),
            (1, 1, 128, 64),
            (1, 1, 132, 33),
            (2, 1, 256, 16),
            (1, 1, 255, 9),
            (0, 1, 4, 4),
            (2, 1, 4, 0),
        ]
    )
    real_size = {"heads": 4, "key_heads": 2, "key_size": 128, "value_size": 128}  # noqa: RUF012

    def make(self, tokens, dtype=np.float32, heads=2, key_heads=1, key_size=12, value_size=32):
        """The state decays slowly, so that a wrong one shows many tokens later."""
        return {
            "q": self.normal(tokens, key_heads, key_size, dtype=dtype),
            "k": self.normal(tokens, key_heads, key_size, dtype=dtype),
            "v": self.normal(tokens, heads, value_size, dtype=dtype),
            "dt": self.normal(tokens, heads, dtype=dtype),
            "beta": self.normal(tokens, heads, dtype=dtype),
            "A": -np.exp(self.normal(heads)) / 5,
            "dt_bias": self.normal(heads) - 2,
            "state": self.normal(SLOTS, heads, key_size, value_size),
        }

    @on_backends()
    def test_keys_of_any_length_and_gates_at_their_ends(self):
        arguments = self.make(6, np.float16) | sequences([6], [1], [3])
        lengths = np.float16([0, 1e-4, 1e4, 1, 1, 1])[:, None, None]
        arguments |= {name: arguments[name] * lengths for name in "qk"}
        arguments["dt"][3], arguments["beta"][4:] = [-1e4, 1e4], [[-1e4], [1e4]]
        self.check_op(arguments)

    @on_backends("emulator")
    def test_decode_moves_little_but_the_state(self):
        arguments = self.make(2, FLOATS[1], key_size=128, value_size=128)
        with self.backend.emulator.counting() as counts:
            self.run_op(arguments | sequences([1, 1], [0, 5], [1, 1]))
        state_bytes = arguments["state"][:2].nbytes
        self.assertEqual((counts["launches"], counts["syncs"], counts["barriers"]), (1, 0, 2))
        self.assertEqual(counts["stored_bytes"], state_bytes + arguments["v"].nbytes)
        self.assertLess(counts["loaded_bytes"], 1.25 * state_bytes)

    @on_backends()
    def test_bad_arguments(self):
        good = self.mixed_batch()
        for error, name, value, message in [
            (ValueError, "q", self.normal(29, 1, 257), r".* \[any, 1 or more, 1 to 256\]"),
            (ValueError, "k", self.normal(29, 2, 12), r"must have shape \[29, 1, 12\]"),
            (TypeError, "v", good["v"].astype("f2"), "must have dtype float32, got float16"),
            (ValueError, "beta", self.normal(29, 3), r"must have shape \[29, 2\], got \[29, 3\]"),
            (TypeError, "state", good["state"].astype("f2"), "must have dtype float32"),
            (ValueError, "state", good["state"][:, :1], r"must have shape \[any, 2, 12, 32\]"),
        ]:
            self.assert_bad(error, f"{name} {message}", good | {name: value})
        more = dict.fromkeys("qk", self.normal(29, 3, 12))
        self.assert_bad(ValueError, "q has 3 heads, which must divide v's 2 heads", good | more)


class GatedRmsNormTest(OpTest):
    def make(self, tokens, width, dtype=np.float32):
        shapes = [(tokens, width), (tokens, width), width]
        return [self.rng.standard_normal(shape).astype(dtype) for shape in shapes]

    def check_norm(self, x, *others, **options):
        out = self.check(gated_rms_norm, x, *others, **options, tolerance=tolerance(x.dtype))
        self.assertEqual(out.dtype, x.dtype)

    @on_backends()
    def test_dtypes_and_layouts(self):
        for dtype, layout in itertools.product(FLOATS, LAYOUTS):
            self.check_norm(*map(layout, self.make(3, 72, dtype)), group_size=36)

    @on_backends()
    def test_widths_and_groups(self):
        for width, group_size in [(1, 1), (21, 7), (512, 64), (576, None), (9001, None), (6, 1)]:
            x, gate, weight = self.make(2, width)
            self.check_norm(x, gate, weight, group_size=group_size)
            self.check_norm(x, None, weight.astype(np.float16), group_size=group_size, eps=0.5)

    @on_backends()
    def test_empty_input(self):
        for tokens, width in [(0, 8), (3, 0)]:
            self.check_norm(*self.make(tokens, width))

    @on_backends()
    def test_columns_of_one_projection(self):
        x, gate, weight = self.make(5, 64)
        self.check_norm(*as_columns([x, gate]), weight)

    @on_backends()
    def test_squares_may_pass_the_range_of_float16(self):
        x, gate, weight = self.make(2, 64, np.float16)
        self.check_norm(x * 10000, gate * 10000, weight)

    @on_backends()
    def test_a_group_depends_on_nothing_else(self):
        x, gate, weight = self.make(100, 1536)
        x[0, :768], x[1] = np.nan, 0
        whole = self.call(gated_rms_norm, x, gate, weight, group_size=768)
        self.assertTrue(np.isnan(whole[0, :768]).all())
        self.assertFalse(whole[1].any())
        for row in [slice(0, 1), slice(99, 100)]:
            alone = self.call(gated_rms_norm, x[row, 768:], gate[row, 768:], weight[768:])
            self.assert_same(alone, whole[row, 768:])

    @on_backends()
    def test_bad_arguments(self):
        good = dict(zip(["x", "gate", "weight"], self.make(2, 8), strict=True))
        for error, name, value, message in [
            (ValueError, "gate", good["gate"][:1], r"must have shape \[2, 8\], got \[1, 8\]"),
            (TypeError, "gate", good["gate"].astype("f2"), "must have dtype float32"),
            (ValueError, "weight", good["weight"][:4], r"must have shape \[8\], got \[4\]"),
            (ValueError, "group_size", 3, "must divide x's 8 columns, got 3"),
            (ValueError, "group_size", 0, "must be 1 or more, got 0"),
            (ValueError, "eps", -1.0, "must be 0 or more, got -1"),
        ]:
            pattern = f"gated_rms_norm: {name} {message}"
            self.assert_refused(error, pattern, gated_rms_norm, **good | {name: value})
