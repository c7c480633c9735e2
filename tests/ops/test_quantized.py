import itertools

import numpy as np

from fastdeploy import reference
from fastdeploy._binding import dlpack
from fastdeploy.network import Levels
from fastdeploy.ops.gpu import QuantizedWeight, moe_experts, quantize_weight, quantized_linear
from fastdeploy.ops.gpu.for_layers import quantized_rows
from tests.backends import BFLOAT16, NumPy
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i64, on_backends, on_kernels

STAND_INS = "portable-vnni", "portable-amx"


def random_weight(rng, inputs, outputs, bits, group_size=32, *, dtype=BFLOAT16, stack=(), **parts):
    """Any levels at all. `zeros=True` and `order=True` give it those."""
    panels, blocks = -(-outputs // 32), -(-inputs // 32) + bool(parts.get("order"))
    per_group = *stack, panels, -(-blocks * 32 // group_size), 32
    words = rng.integers(-(2**31), 2**31, (*stack, panels, blocks, bits, 32), np.int32)
    scales = (rng.normal(size=per_group) / 2**bits / inputs**0.5).astype(dtype)
    zeros = rng.integers(2**bits, size=per_group).astype(dtype) if parts.get("zeros") else None
    order = None
    if parts.get("order"):
        order = rng.random((*stack, blocks * 32)).argsort().astype(np.int32)
        order[order >= inputs] = -1
    return QuantizedWeight(words, scales, zeros, order, inputs, outputs, group_size)


class Quantize(OpTest):
    @on_backends()
    def test_it_has_the_references_bits(self):
        for (inputs, outputs, size), bits, dtype in zip(
            [(1, 1, 32), (64, 32, 32), (100, 37, 64), (70, 5, 1024), (33, 65, 32), (96, 8, 64)],
            itertools.cycle([4, 8]),
            itertools.cycle(FLOATS),
        ):
            weight = self.rng.standard_t(3, (inputs, outputs)).astype(dtype)
            self.check(quantize_weight, weight, bits, size)
            self.check(quantize_weight, weight.T.copy(), bits, size, transposed=True)

    @on_kernels
    def test_any_layout_and_any_size_of_value(self):
        sizes = f32([0, 1e-44, 1e-38, 1e-30, 1, 1e30, 3e38])
        weight = self.rng.uniform(-1, 1, (40, len(sizes))).astype(np.float32) * sizes
        for layout, bits in zip(LAYOUTS, [4, 8, 8, 4], strict=True):
            restored = reference.dequantize_weight(
                self.check(quantize_weight, layout(weight), bits)
            )
            self.assertTrue((abs(restored - weight) <= sizes / 2**bits * 2.5 + 4e-36).all())

    @on_backends("numpy")
    def test_it_is_closer_than_scaling_by_the_peak(self):
        weight = self.rng.normal(size=(32, 500)).astype(np.float32)
        scales = np.take_along_axis(weight, abs(weight).argmax(0)[None], 0) / -8
        plain = np.rint(weight / scales).clip(-8, 7) * scales
        ours = reference.dequantize_weight(quantize_weight(weight))
        self.assertLess(((ours - weight) ** 2).sum(), 0.92 * ((plain - weight) ** 2).sum())

    @on_kernels
    def test_refusals(self):
        weight = np.ones((40, 50), np.float32)
        self.assert_refused(ValueError, "bits must be 4 or 8, got 3", quantize_weight, weight, 3)
        self.assert_refused(
            ValueError, "group_size must be a multi", quantize_weight, weight, 4, 48
        )
        for bad in np.nan, np.inf, -np.inf:
            weight[35, 41] = bad
            self.assert_refused(ValueError, "NaN or an infinity .* 41", quantize_weight, weight)


class Product(OpTest):
    def cases(self):
        for rows, inputs, outputs, size, dtype, parts in [
            (1, 32, 32, 32, BFLOAT16, {}),
            (0, 5, 3, 32, BFLOAT16, {}),
            (3, 100, 37, 64, np.float16, dict(zeros=True)),
            (17, 70, 65, 32, np.float32, dict(order=True)),
            (7, 160, 9, 128, np.float16, dict(zeros=True, order=True)),
            (113, 33, 2, 4096, BFLOAT16, {}),
        ]:
            for bits in 4, 8:
                weight = random_weight(self.rng, inputs, outputs, bits, size, dtype=dtype, **parts)
                yield self.rng.standard_t(3, (rows, inputs)).astype(np.float32), weight

    def assert_right(self, x, weight, **tolerance):
        expected = reference.quantized_linear(x, weight, round_x=not self.backend.is_gpu)
        actual = self.call(quantized_linear, x, weight)
        self.assert_same(actual, expected, narrowed=x.dtype, **tolerance)

    @on_backends()
    def test_it_gives_the_references_result(self):
        for x, weight in self.cases():
            self.assert_right(x, weight, rtol=1e-5, atol=1e-5)

    @on_kernels
    def test_rows_of_any_dtype_and_layout(self):
        weight = random_weight(self.rng, 70, 40, 4)
        for dtype, layout in itertools.product(FLOATS[1:], LAYOUTS):
            x = layout(self.rng.normal(size=(3, 70)).astype(dtype))
            self.assert_right(x, weight, rtol=2**-7, atol=1e-5)

    @on_backends("numpy")
    def test_no_sum_saturates(self):
        for bits, word, value in itertools.product([4, 8], [-1, 0], [127, -127, 120, -120]):
            weight = random_weight(self.rng, 64, 8, bits, zeros=True)
            weight.words[...] = word
            x = np.full((9, 64), value, np.float32)
            x[:, ::32] = np.sign(value) * 127
            self.assert_right(x, weight, rtol=1e-6, atol=1e-3)

    @on_kernels
    def test_a_row_does_not_depend_on_the_others(self):
        for bits in 4, 8:
            weight = random_weight(self.rng, 100, 40, bits, zeros=True)
            x = self.rng.normal(size=(100, 100)).astype(np.float32)
            x[3, 7], x[4, 99] = np.nan, np.inf
            whole = self.call(quantized_linear, x, weight)
            self.assertFalse(np.isfinite(whole[3:5]).any())
            for rows in slice(0, 1), slice(5, 12), slice(70, 100):
                self.assert_same(self.call(quantized_linear, x[rows], weight), whole[rows])

    def test_every_form_gives_the_same_bits(self):
        """But that the portable build has no fused multiply-add."""
        self.rng = np.random.default_rng(0)
        for x, weight in self.cases():
            for names in ["portable", *STAND_INS], dlpack.supported_isas()[1:]:
                results = []
                for name in names:
                    with NumPy(name).active():
                        results.append(quantized_linear(x, weight).tobytes())
                    self.assertEqual(results[-1], results[0], name)

    @on_kernels
    def test_refusals(self):
        x, weight = np.ones((2, 40), np.float32), random_weight(self.rng, 40, 33, 4)
        for pattern, change in {
            "x must": dict(in_features=41),
            "words must": dict(out_features=65),
            "words must have 4 or 8": dict(words=np.zeros((2, 2, 5, 32), np.int32)),
            "words must be contiguous": dict(words=LAYOUTS[1](weight.words)),
            "scales must": dict(group_size=64),
            "order must": dict(order=np.zeros(40, np.int32)),
        }.items():
            self.assert_refused(ValueError, pattern, quantized_linear, x, weight._replace(**change))
        self.assert_refused(TypeError, "must be a QuantizedWeight", quantized_linear, x, x.T)


class Others(OpTest):
    @on_kernels
    def test_a_lookup(self):
        for bits, dtype in zip([4, 8, 4], FLOATS, strict=True):
            table = random_weight(self.rng, 70, 40, bits, 64, zeros=bits == 8)
            ids, like = i64([3, 42, 43, 2, -1, 20]), np.zeros(1, dtype)
            expected = reference._layers.quantized_rows(ids, table, 3, like)
            self.assert_same(self.call(quantized_rows, ids, table, 3, like), expected, rtol=0)

    @on_kernels
    def test_experts(self):
        x = self.rng.normal(size=(9, 40)).astype(np.float32)
        choices = self.rng.integers(-1, 3, (9, 2)), self.rng.random((9, 2), np.float32)
        for bits, parts in (4, {}), (8, dict(zeros=True, order=True)):
            gate_up = random_weight(self.rng, 40, 70, bits, stack=[3], **parts)
            down = random_weight(self.rng, 35, 40, bits, 64, stack=[3], **parts)
            arguments = x, *choices, gate_up, down
            expected = reference.moe_experts(*arguments, round_x=not self.backend.is_gpu)
            self.assert_same(self.call(moe_experts, *arguments), expected, rtol=1e-5, atol=1e-5)
        self.assert_refused(ValueError, "gate_up must", moe_experts, x, *choices, down, down)

    def test_the_models_unpack_as_the_reference_does(self):
        rng = np.random.default_rng(0)
        for bits, has_parts in itertools.product([4, 8], [False, True]):
            weight = random_weight(rng, 70, 33, bits, 64, zeros=has_parts, order=has_parts)
            expected = reference.dequantize_weight(weight).T
            np.testing.assert_array_equal(Levels.unpack(weight).values(), expected)
