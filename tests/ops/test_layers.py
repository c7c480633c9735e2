import itertools
from unittest import mock

import numpy as np

from fastdeploy import reference
from fastdeploy.ops.gpu._layers import ACTIVATIONS, activate, rotate
from fastdeploy.reference import _layers
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, on_backends


def rounding_of(dtype):
    """One unit in the last place of a 16-bit result; a few in float32."""
    return {
        "rtol": {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}[dtype.name],
        "atol": 2e-6,
    }


@mock.patch.multiple(reference, create=True, activate=_layers.activate, rotate=_layers.rotate)
class LayerOpsTest(OpTest):
    @on_backends()
    def test_activations_over_their_range(self):
        x = np.concatenate([np.linspace(-12, 12, 999), [-1e4, -100, 100, 1e4, np.nan]])
        for name in ACTIVATIONS:
            self.check(activate, f32([x]), name, tolerance=rounding_of(FLOATS[0]))

    @on_backends()
    def test_activate_widths_dtypes_and_layouts(self):
        for width, dtype, layout in itertools.product([2, 14, 24, 64], FLOATS, LAYOUTS):
            x = layout(self.rng.standard_normal((3, width)).astype(dtype))
            for name, gated in ("silu", True), ("gelu", False):
                self.check(activate, x, name, gated=gated, tolerance=rounding_of(dtype))

    @on_backends()
    def test_rotate_sizes_dtypes_and_layouts(self):
        for size, dtype, layout in itertools.product([2, 12, 40, 64], FLOATS, LAYOUTS):
            x = layout(self.rng.standard_normal((3, 5, size)).astype(dtype))
            angles = self.rng.uniform(0, 7, (3, size // 2)).astype(np.float32)
            cos, sin = layout(np.cos(angles)), layout(np.sin(angles))
            self.check(rotate, x, cos, sin, 4, tolerance=rounding_of(dtype))

    @on_backends()
    def test_more_rows_than_one_pass_of_the_grid_or_one_thread(self):
        x = self.rng.standard_normal((300, 8, 128)).astype(np.float32)
        tolerance, angles = rounding_of(x.dtype), x[:, 0, :64].copy()
        self.check(activate, x.reshape(300, -1), "silu", gated=True, tolerance=tolerance)
        self.check(rotate, x, np.cos(angles), np.sin(angles), 8, tolerance=tolerance)

    @on_backends()
    def test_empty_input(self):
        for shape in (0, 4), (3, 0):
            self.check(activate, np.zeros(shape, np.float32), "relu", gated=True)
        angles = np.ones((2, 1), np.float32)
        self.check(rotate, np.ones((0, 2, 2), np.float32), angles[:0], angles[:0], 2)
        self.check(rotate, np.ones((2, 2, 2), np.float32), angles, angles, 0)

    @on_backends()
    def test_bad_arguments(self):
        x, angles = np.ones((2, 3, 4), np.float32), np.ones((2, 2), np.float32)
        self.assert_refused(ValueError, "even width", activate, f32([[1]]), "relu", gated=True)
        self.assert_refused(ValueError, "activation must be one of", activate, angles, "tanh")
        for message, arguments in [
            ("x must have an even head size, got 3", (x[:, :, :3], angles, angles, 1)),
            (r"sin must have shape \[2, 2\]", (x, angles, angles[:1], 1)),
            ("num_heads must be .* got 4", (x, angles, angles, 4)),
        ]:
            self.assert_refused(ValueError, f"rotate: {message}", rotate, *arguments)
