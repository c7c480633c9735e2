"""The matrix product, and the lookup in the CPU's panels."""

import contextlib
import itertools
import os
from unittest import mock

import numpy as np

from fastdeploy import reference
from fastdeploy._binding import dlpack
from fastdeploy.ops.gpu import linear
from fastdeploy.ops.gpu.for_layers import panel_linear, panel_rows
from fastdeploy.reference import _layers
from tests.backends import NumPy
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i32, i64, on_backends, on_kernels

on_the_cpu = on_backends("numpy", "paddle", "torch")


def panels_of(rows):
    """[N, K] as panels. The columns past N hold NaN, which must reach no result."""
    padded = np.full((-(-len(rows) // 32) * 32, rows.shape[1]), np.nan, rows.dtype)
    padded[: len(rows)] = rows
    return padded.reshape(len(padded) // 32, 32, rows.shape[1]).transpose(0, 2, 1).copy()


def forms_of(rows):
    """Each way to pass the weight [N, K], with the value of `transposed` that goes with it."""
    return [(panels_of(rows), False), (rows, True), (rows.T, False), (rows.T.copy(), False)]


def call_for(weight, width, transposed):
    """The op that takes this form of weight, and its keywords."""
    if weight.ndim == 3:
        return panel_linear, {"out_features": width}
    return linear, {"transposed": transposed}


@contextlib.contextmanager
def threads(count):
    before = dlpack.num_threads()
    dlpack.set_num_threads(count)
    try:
        yield
    finally:
        dlpack.set_num_threads(before)


@mock.patch.multiple(
    reference, create=True, panel_linear=_layers.panel_linear, panel_rows=_layers.panel_rows
)
class LinearTest(OpTest):
    def put(self, value):
        if self.backend.is_card and np.ndim(value) == 3 and "refused" not in self.id():
            self.skipTest("panels are for the CPU")
        return super().put(value)

    def whole(self, *shape, dtype=np.float32):
        """Small whole numbers, whose products and sums are exact in any order."""
        return self.rng.integers(-8, 9, shape).astype(dtype)

    def normal(self, *shape, dtype=np.float32):
        return self.rng.standard_normal(shape).astype(dtype)

    def check_exactly(self, x, weight, width, transposed=False):
        op, options = call_for(weight, width, transposed)
        out = self.check(op, x, weight, **options, tolerance={"rtol": 0})
        self.assertEqual(out.dtype, np.float32)

    @on_the_cpu
    def test_every_form_and_dtype_around_a_panel_and_a_run(self):
        sizes = [(3, 1), (1, 31), (17, 32), (255, 33), (256, 7), (257, 64), (530, 81)]
        for (depth, width), dtype in itertools.product(sizes, FLOATS):
            x = self.whole(3, depth)
            for weight, transposed in forms_of(self.whole(width, depth, dtype=dtype)):
                self.check_exactly(x, weight, width, transposed)

    @on_backends("numpy")
    def test_every_height_of_tile_and_more_rows_than_one_pass_takes(self):
        for dtype in FLOATS:
            panels = panels_of(self.whole(40, 19, dtype=dtype))
            for rows in [*range(1, 27), 191, 192, 193, 385]:
                self.check_exactly(self.whole(rows, 19), panels, 40)
        self.check_exactly(self.whole(100, 2100), panels_of(self.whole(33, 2100)), 33)

    @on_the_cpu
    def test_layouts(self):
        x, rows = self.whole(5, 36), self.whole(35, 36, dtype=np.float16)
        for layout in LAYOUTS:
            self.check_exactly(layout(x), layout(rows), 35, transposed=True)
            self.check_exactly(layout(x), layout(rows.T.copy()), 35)
        self.check_exactly(x, LAYOUTS[2](panels_of(rows)), 35)

    @on_backends("numpy")
    def test_a_long_sum_is_as_accurate_as_a_short_one(self):
        """Adding these 16,384 terms one after another errs by 5e-6."""
        x, rows = np.abs(self.normal(4, 16384)), np.abs(self.normal(32, 16384))
        self.check(panel_linear, x, panels_of(rows), 32, tolerance={"rtol": 1e-6})

    @on_backends("numpy")
    def test_no_batch_form_or_thread_changes_a_bit(self):
        x = self.normal(200, 300)
        for dtype in FLOATS:
            rows = self.normal(230, 300, dtype=dtype)
            with threads(1):
                expected = panel_linear(x, panels_of(rows), 230)
            for count, (weight, transposed) in itertools.product([1, 3], forms_of(rows)):
                for part in np.s_[:], np.s_[7:8], np.s_[3:8], np.s_[150:175]:
                    op, options = call_for(weight, 230, transposed)
                    with threads(count):
                        out = op(x[part], weight, **options)
                    self.assert_same(out, expected[part])
            self.assert_same(panel_linear(x, panels_of(f32(rows)), 230), expected)
            self.assert_same(linear(x, rows[45:99], transposed=True), expected[:, 45:99])

    def test_avx2_and_avx512_give_the_same_bits(self):
        if "avx512" not in dlpack.supported_isas():
            self.skipTest("this CPU has no AVX-512")
        self.rng = np.random.default_rng(0)
        for count, dtype in itertools.product([1, 29], FLOATS):
            x, panels = self.normal(count, 600), panels_of(self.normal(70, 600, dtype=dtype))
            with NumPy("avx2").active():
                expected = panel_linear(x, panels, 70)
            with NumPy("avx512").active():
                self.assert_same(panel_linear(x, panels, 70), expected)

    @on_backends("numpy")
    def test_a_nan_stays_in_its_row_or_its_column(self):
        x, rows = self.whole(7, 20), self.whole(40, 20)
        x[2, 19] = rows[33, 0] = np.nan
        for dtype in FLOATS:
            for weight, transposed in forms_of(rows.astype(dtype)):
                self.check_exactly(x, weight, 40, transposed)

    @on_backends("numpy")
    def test_every_sixteen_bit_weight_is_read_exactly(self):
        for dtype in FLOATS[1:]:
            rows = np.arange(2**16, dtype=np.uint16).view(dtype)[:, None]
            with np.errstate(invalid="ignore"):
                self.check_exactly(f32([[1]]), panels_of(rows), len(rows))

    @on_the_cpu
    def test_empty_input(self):
        for rows, depth, width in (0, 5, 3), (2, 0, 3), (2, 5, 0):
            for weight, transposed in forms_of(self.whole(width, depth)):
                self.check_exactly(self.whole(rows, depth), weight, width, transposed)

    @on_the_cpu
    def test_panel_rows(self):
        for dtype, start, layout in itertools.product(FLOATS, [0, 5], LAYOUTS):
            panels = panels_of(self.normal(70, 9, dtype=dtype))
            self.check(panel_rows, layout(i32(range(-2, 80))), panels, 70, start)
        self.check(panel_rows, i64([-(2**63), 2**63 - 1, 2**32 + 6, 6]), panels, 70, 5)
        self.check(panel_rows, i64([]), panels, 70, 0)
        self.check(panel_rows, i64([0]), panels[:0], 0, 0)

    @on_the_cpu
    def test_bad_arguments(self):
        x, rows = self.whole(2, 6), self.whole(33, 6)
        panels, spread = panels_of(rows), LAYOUTS[1]
        for op, message, arguments in [
            (linear, r"weight must have shape \[6, 6\], got \[33, 6\]", (x, rows)),
            (linear, r"weight must have shape \[any, any\], got \[2, 6, 32\]", (x, panels)),
            (panel_linear, r"weight must have shape \[1, 6, 32\]", (x, panels, 32)),
            (panel_linear, "weight must be contiguous", (x, spread(panels), 33)),
            (panel_linear, "out_features must be 0 to", (x, panels, -2)),
            (panel_rows, r"panels must have shape \[3, any, 32\]", (i32([0]), panels, 65, 0)),
            (panel_rows, "vocab_start must be 0 or more", (i32([0]), panels, 33, -1)),
        ]:
            name = "panel_rows" if op is panel_rows else "linear"
            self.assert_refused(ValueError, f"{name}: {message}", op, *arguments)
        self.assert_refused(TypeError, "x must have dtype float32", linear, x.astype("f2"), x.T)

    @on_backends()
    def test_plain_weights_with_rows_of_either_dtype(self):
        """The sums stay small enough to be exact in bfloat16."""
        sizes = [
            (1, 1, 1),
            (3, 36, 5),
            (8, 129, 4),
            (9, 700, 7),
            (17, 1028, 3),
            (2, 0, 3),
            (0, 4, 2),
        ]
        for (count, depth, width), dtype in itertools.product(sizes, FLOATS):
            x, rows = (
                np.sign(self.whole(count, depth)),
                np.sign(self.whole(width, depth, dtype=dtype)),
            )
            for given, layout in itertools.product([x, x.astype(dtype)], LAYOUTS[:3]):
                self.check(linear, layout(given), rows, transposed=True, tolerance={"rtol": 0})
                self.check(linear, given, layout(rows.T.copy()), tolerance={"rtol": 0})

    @on_kernels
    def test_a_row_has_the_same_bits_in_any_batch(self):
        """On the tensor cores these numbers of rows take every size of tile."""
        for dtype in FLOATS:
            x, rows = self.normal(70, 1160, dtype=dtype), self.normal(6, 1160, dtype=dtype)
            # Terms that cancel show the order of a sum, even after its rounding to 16 bits.
            x[:, [0, -40]], rows[:, 0], rows[:, -40] = 2**12, 2**8, -(2**8)
            expected = self.call(linear, x, rows, transposed=True)
            for part, layout in zip(np.s_[11:12, 5:14, 40:65, 1:65], LAYOUTS, strict=True):
                out = self.call(linear, layout(x[part]), rows, transposed=True)
                self.assert_same(out, expected[part])

    @on_kernels
    def test_around_the_tiles_and_runs_of_the_tensor_cores(self):
        sizes = [(1, 8, 1), (16, 136, 17), (17, 1032, 33), (33, 2200, 31), (65, 40, 65)]
        for (count, depth, width), dtype in itertools.product(sizes, FLOATS[1:]):
            x, rows = self.whole(count, depth, dtype=dtype), self.whole(width, depth, dtype=dtype)
            # These NaNs lie beside the rows, and must reach no result.
            wide = [np.pad(each, 8, constant_values=np.nan)[8:-8, 8:-8] for each in (x, rows)]
            out = self.call(linear, *wide, transposed=True)
            self.assert_same(out, reference.linear(x, rows, transposed=True).astype(dtype))

    def counts_of(self, count, depth, width):
        x, rows = (np.ones((size, depth), FLOATS[2]) for size in (count, width))
        with self.backend.emulator.counting() as counts:
            self.assertTrue((self.call(linear, x, rows, transposed=True) == depth).all())
        return counts

    @on_backends("emulator-hopper")
    def test_one_launch_reads_the_weights_once_and_fills_an_h100(self):
        for count, blocks in (1, 256), (32, 128), (64, 128):
            counts = self.counts_of(count, 32, 4096)
            self.assertEqual((counts["launches"], counts["blocks"]), (1, blocks))
            # Each block also reads x, in whole tiles of rows.
            self.assertEqual(counts["loaded_bytes"], 2 * 32 * (4096 + blocks * max(count, 16)))

    @on_backends("emulator-hopper")
    def test_the_setting_and_an_older_card_give_the_plain_kernel(self):
        def change_cards():  # what is known of a card is kept until another is used
            on_other = self.backend.emulator.EmulatedArray.of(np.ones((1, 8), "f2"), "small")
            linear(on_other, on_other, transposed=True)

        self.assertGreater(self.counts_of(2, 16, 3)["products"], 0)
        with mock.patch.dict(os.environ, FASTDEPLOY_PLAIN_KERNELS="1"):
            self.assertEqual(self.counts_of(2, 16, 3)["products"], 0)
        change_cards()
        self.addCleanup(change_cards)
        with self.backend.emulator.settings(major=7):
            self.assertEqual(self.counts_of(2, 16, 3)["products"], 0)

    @on_backends("emulator", "paddle-gpu", "torch-gpu")
    def test_panels_are_refused_on_a_gpu(self):
        panels = np.ones((1, 2, 32), np.float32)
        self.assert_refused(ValueError, "linear: .*CPU", panel_linear, f32([[1, 2]]), panels, 3)
        self.assert_refused(ValueError, "panel_rows: .*CPU", panel_rows, i32([1]), panels, 3, 0)
