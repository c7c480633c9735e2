import itertools
import os
from unittest import mock

import numpy as np

from fastdeploy import reference
from fastdeploy.ops.gpu import embedding_gather, gated_rms_norm
from fastdeploy.ops.gpu.for_layers import (
    ACTIVATIONS,
    GATES,
    activate,
    add_norm,
    decay_rates,
    gate,
    norm_heads,
    rescale,
    rotary_angles,
    row_checksums,
    split_heads,
)
from fastdeploy.reference import _layers
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i32, i64, on_backends

FLOAT32 = FLOATS[0]
OPS = (
    activate,
    add_norm,
    decay_rates,
    gate,
    norm_heads,
    rescale,
    rotary_angles,
    row_checksums,
    split_heads,
)
REFERENCES = {op.__name__: getattr(_layers, op.__name__) for op in OPS}


def rounding_of(dtype):
    """One unit in the last place of a 16-bit result; a few in float32."""
    rtol = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}[dtype.name]
    return {"rtol": rtol, "atol": 2e-6}


@mock.patch.multiple(reference, create=True, **REFERENCES)
class LayerOpsTest(OpTest):
    def normal(self, shape, dtype=FLOAT32, layout=np.asarray):
        """Multiples of 1/32, so that sums of them are exact in float32."""
        return layout((np.round(self.rng.standard_normal(shape) * 32) / 32).astype(dtype))

    @on_backends()
    def test_activations_over_their_range(self):
        x = np.concatenate([np.linspace(-12, 12, 999), [-1e4, -100, 100, 1e4, np.nan]])
        for name in ACTIVATIONS:
            self.check(activate, f32([x]), None, name, tolerance=rounding_of(FLOAT32))

    @on_backends()
    def test_activate(self):
        for width, dtype, layout in itertools.product([2, 14, 20, 64], FLOATS, LAYOUTS):
            x, bias = self.normal((3, width), dtype, layout), self.normal(width, dtype, layout)
            tolerance = rounding_of(dtype)
            self.check(activate, x, None, "silu", gated=True, tolerance=tolerance)
            self.check(activate, x.copy(), bias, "gelu_tanh", gated=True, tolerance=tolerance)
            self.check(activate, x, bias, "gelu", tolerance=tolerance)

    @on_backends("emulator")
    def test_small_kernels_start_early_on_an_h100(self):
        """The emulator fails such a kernel if it does not wait for the one before."""
        x, weight = self.normal((2, 24)), self.normal(24)
        for plain, (op, *args) in itertools.product(
            "01",
            [
                (activate, x, None, "silu"),
                (add_norm, x, None, None, weight, None, 1e-5, False),
                (gated_rms_norm, x, x, weight),
                (rotary_angles, i32([0, 1]), weight),
                (split_heads, x, None, None, None, 1, 1),
                (embedding_gather, i64([1]), x),
            ],
        ):
            with (
                mock.patch.dict(os.environ, FASTDEPLOY_PLAIN_KERNELS=plain),
                self.backend.emulator.counting() as counts,
            ):
                self.call(op, *args)
            starts_early = self.backend.card == "hopper" and plain == "0"
            self.assertEqual((counts["launches"], counts["early_launches"]), (1, starts_early))

    @on_backends()
    def test_rescale(self):
        for dtype, layout, widen in itertools.product(FLOATS, LAYOUTS, [False, True]):
            x, bias = self.normal((3, 21), dtype, layout), self.normal(21, dtype, layout)
            self.check(rescale, x, bias, widen=widen)
            self.check(rescale, x, None, 0.25, widen=widen)
            self.check(rescale, x, bias, 7.3, 5.0, widen=widen, tolerance=rounding_of(dtype))
            self.check(rescale, x, bias, 0.25, widen=widen, addend=x[::-1])

    @on_backends()
    def test_gate(self):
        for (dtype, function), layout in itertools.product(
            zip(FLOATS, GATES, strict=True), LAYOUTS
        ):
            x = self.normal((3, 21), dtype, layout)
            for shape in (3, 21), (1, 21), (3, 1):
                by = self.normal(shape, FLOAT32, layout)
                self.check(gate, x, by, function, tolerance=rounding_of(dtype))
        wide = f32([[*np.linspace(-12, 12, 99), -1e4, 1e4, np.nan]])
        for function in GATES:
            self.check(gate, np.ones_like(wide), wide, function, tolerance=rounding_of(FLOAT32))
        self.assert_refused(ValueError, r"by must broadcast to \[3, 21\]", gate, x, x[:2], "silu")

    @on_backends()
    def test_a_soft_cap_over_its_range(self):
        x = f32([[*np.geomspace(1e-9, 1e9, 500), *np.linspace(-200, 200, 999), np.inf, -np.inf]])
        self.check(rescale, x, None, 1.0, 30.0, tolerance=rounding_of(FLOAT32))

    @on_backends()
    def test_norm_heads(self):
        for size, dtype, layout in itertools.product([1, 6, 40, 256], FLOATS, LAYOUTS):
            x, weight = self.normal((3, 7 * size), dtype, layout), self.normal(size, dtype, layout)
            for arguments in (0, 7, 1e-6, 0.0), (2, 3, 0.5, 1.0), (7, 0, 0.5, 0.0):
                self.check(norm_heads, x, weight, *arguments, tolerance=rounding_of(dtype))

    @on_backends()
    def test_decay_rates_are_rounded_correctly(self):
        for dtype, layout in itertools.product(FLOATS, LAYOUTS):
            self.check(decay_rates, layout(self.rng.uniform(-4, 4, 500).astype(dtype)))

    @on_backends()
    def test_row_checksums(self):
        for width, dtype, layout in itertools.product([0, 1, 77], FLOATS, LAYOUTS):
            self.check(row_checksums, self.normal((5, width), dtype, layout))

    @on_backends()
    def test_a_checksum_shows_any_flipped_bit_and_any_swap(self):
        row = self.rng.standard_normal(24).astype(np.float32).view(np.uint32)
        changed = [row ^ np.eye(24, dtype="u4")[at] << bit for at in range(24) for bit in range(32)]
        for first, second in itertools.combinations(range(24), 2):
            changed.append(swapped := row.copy())
            swapped[[first, second]] = row[[second, first]]
        sums = self.call(row_checksums, np.stack([row, row ^ 2**31, *changed]).view(np.float32))
        self.assertNotIn(sums[0], sums[1:])

    @on_backends()
    def test_add_norm(self):
        for width, dtype, layout in itertools.product([3, 21, 600], FLOATS, LAYOUTS):
            rows = [self.normal((3, width), kind, layout) for kind in (dtype, dtype, FLOAT32)]
            residual, update, wide = rows
            update_bias, weight, bias = (self.normal(width, dtype, layout) for _ in range(3))
            for arguments in [
                (residual, update, update_bias, weight, bias, 1e-5, True),
                (wide, update, None, weight, None, 0.5, False),
                (wide, update, None, weight, None, 0.5, False, 1.0),
                (residual.copy(), None, None, weight.copy(), bias, 1e-5, True),
            ]:
                self.check(add_norm, *arguments, tolerance=rounding_of(dtype))

    @on_backends()
    def test_a_large_mean_does_not_swamp_the_variance(self):
        x, weight = 4096 + self.normal((2, 64)), np.ones(64, np.float32)
        self.check(add_norm, x, None, None, weight, None, 0, True, tolerance=rounding_of(FLOAT32))

    @on_backends()
    def test_split_heads(self):
        for size, dtype, layout in itertools.product([1, 3, 12, 40], FLOATS, LAYOUTS):
            qkv, bias = (
                self.normal((3, 7 * size), dtype, layout),
                self.normal(7 * size, dtype, layout),
            )
            tolerance = rounding_of(dtype)
            self.check(split_heads, qkv.copy(), bias, None, None, 3, 2, tolerance=tolerance)
            if size % 2 == 0:
                angles = self.normal((3, size // 2))
                cos, sin = layout(np.cos(angles)), layout(np.sin(angles))
                self.check(split_heads, qkv, None, cos, sin, 3, 2, tolerance=tolerance)
                self.check(
                    split_heads, qkv.copy(), bias.copy(), cos, sin, 5, 1, tolerance=tolerance
                )

    @on_backends()
    def test_turning_neighbours_and_part_of_a_head(self):
        sizes = (2, 1), (7, 2), (40, 20), (64, 24), (64, 9)
        for (size, pairs), dtype, neighbours in itertools.product(sizes, FLOATS, [False, True]):
            qkv, bias = self.normal((3, 7 * size), dtype), self.normal(7 * size, dtype)
            angles = self.normal((3, pairs))
            arguments = qkv, bias, np.cos(angles), np.sin(angles), 3, 2, neighbours
            self.check(split_heads, *arguments, tolerance=rounding_of(dtype))

    @on_backends()
    def test_rotary_angles_are_rounded_once_at_any_position(self):
        frequencies = f32(500_000 ** -np.linspace(0, 1, 33))
        positions = [0, 1, 2, 355, 4095, 131_071, 2**20, 2**24 + 1, -7]
        for integers, layout in itertools.product([i32, i64], LAYOUTS):
            given = layout(integers(positions)), layout(frequencies)
            cos, sin = self.check(rotary_angles, *given, tolerance={"rtol": 0, "atol": 2**-24})
            self.assertEqual((cos.dtype, sin.dtype), (FLOAT32, FLOAT32))
        alone = self.call(rotary_angles, i32([4095]), frequencies[5:6])
        self.assert_same(alone, [cos[4:5, 5:6], sin[4:5, 5:6]])

    @on_backends()
    def test_more_work_than_one_pass_or_one_thread_takes(self):
        x, bias, tolerance = self.normal((40, 5120)), self.normal(5120), rounding_of(FLOAT32)
        angles = self.normal((40, 64))
        self.check(activate, x, bias, "relu", tolerance=tolerance)
        self.check(split_heads, x, bias, np.cos(angles), np.sin(angles), 32, 4, tolerance=tolerance)
        self.check(add_norm, x[:9].copy(), x[9:18], bias, bias, bias, 0, True, tolerance=tolerance)

    @on_backends()
    def test_empty_input(self):
        for rows, width in (0, 6), (3, 0):
            x, weight = self.normal((rows, width)), self.normal(width)
            self.check(activate, x, weight, "relu", gated=True)
            self.check(add_norm, x, None, None, weight, None, 0, True)
            self.check(split_heads, x, weight, None, None, 1, 1)
            self.check(rotary_angles, i32(range(rows)), weight, tolerance={"atol": 0})

    @on_backends()
    def test_bad_arguments(self):
        x, weight, angles = self.normal((2, 12)), self.normal(12), self.normal((2, 2))
        for op, message, arguments in [
            (activate, r"bias must have shape \[12\]", (x, weight[1:], "relu")),
            (activate, "activation must be one of", (x, None, "tanh")),
            (
                add_norm,
                r"update must have shape \[2, 12\]",
                (x, x[:1].copy(), None, weight, None, 0, True),
            ),
            (add_norm, "update_bias needs an update", (x, None, weight, weight, None, 0, True)),
            (add_norm, "eps must be 0 or more", (x, None, None, weight, None, -1, True)),
            (split_heads, "qkv must have a width that its 5 heads", (x, None, None, None, 1, 2)),
            (split_heads, r"cos must have shape \[2, 0 to 1\]", (x, None, angles, angles, 2, 1)),
            (split_heads, "cos and sin must be given together", (x, None, None, angles, 1, 1)),
            (split_heads, r"sin must have shape \[2, 2\]", (x, None, angles, angles[:1], 1, 1)),
            (rotary_angles, "positions .*2147483648", (i64([2**31]), weight)),
            (rotary_angles, r"frequencies must have shape \[any", (i32([1]), x)),
            (split_heads, "num_kv_heads must be 1 to", (x, None, None, None, 1, 0)),
        ]:
            self.assert_refused(ValueError, f"{op.__name__}: {message}", op, *arguments)
        self.assert_refused(
            ValueError, "even width", activate, f32([[1]]), None, "relu", gated=True
        )
        self.assert_refused(
            TypeError, "bias must have dtype float32", activate, x, weight.astype("f2"), "relu"
        )
