"""The CUDA kernels of quantized weights: their tiles, their exactness and their budgets."""

import itertools
import os
from unittest import mock

import numpy as np

from fastdeploy import reference
from fastdeploy.network._stored import matrix_of
from fastdeploy.ops.gpu import moe_experts, quantized_linear
from fastdeploy.ops.gpu.for_layers import quantized_rows
from tests.backends import BFLOAT16
from tests.ops.test_layers import rounding_of
from tests.ops.test_quantized import random_weight
from tests.parity import FLOATS, LAYOUTS, OpTest, i32, on_backends, unaligned

on_gpus = on_backends("emulator", "paddle-gpu", "torch-gpu")
HALVES = FLOATS[1:]


def expected_of(x, weight):
    return reference.quantized_linear(x, weight, round_x=False)


class Product(OpTest):
    """The emulator's H100 gives these sizes the smallest tile, and its other card the larger."""

    @on_gpus
    def test_every_level_is_widened_exactly(self):
        for dtype, bits in itertools.product(FLOATS, [4, 8]):
            weight = random_weight(self.rng, 32, 64, bits)
            weight.words.view(np.uint8).flat = self.rng.permutation(weight.words.nbytes) % 256
            weight.scales[...] = 1
            out = self.call(quantized_linear, np.eye(32, dtype=dtype), weight)
            self.assert_same(out, reference.dequantize_weight(weight).astype(dtype))

    @on_gpus
    def test_around_the_tiles_slices_and_groups(self):
        """With whole inputs, and zeros and scales of a few bits, any order of a sum is exact."""
        sizes = [
            (1, 1, 1, 32, {}),
            (16, 264, 33, 96, dict(zeros=True)),
            (17, 70, 65, 64, dict(order=True)),
            (33, 520, 31, 2**20, dict(zeros=True, order=True)),
            (2, 2848, 8, 160, dict(zeros=True)),  # each warp goes round its stages
        ]
        kinds = zip(itertools.product(sizes, [4, 8]), itertools.cycle(FLOATS))
        for ((rows, inputs, outputs, size, parts), bits), stored in kinds:
            weight = random_weight(self.rng, inputs, outputs, bits, size, dtype=stored, **parts)
            weight.scales[...] = self.rng.integers(-3, 4, weight.scales.shape) / 8
            if weight.zeros is not None:
                weight.zeros[...] = weight.zeros + 0.25
            whole = self.rng.integers(-2, 3, (rows, inputs))
            expected = expected_of(whole, weight) + 0
            for dtype in FLOATS:
                # These NaNs lie beside the rows, and must reach no result.
                x = np.pad(whole.astype(dtype), 8, constant_values=np.nan)[8:-8, 8:-8]
                self.assert_same(self.call(quantized_linear, x, weight), expected.astype(dtype))

    @on_gpus
    def test_a_weight_may_lie_anywhere(self):
        weight = random_weight(self.rng, 40, 9, 4, zeros=True)
        x = self.rng.normal(size=(2, 40)).astype(BFLOAT16)
        for field in "words", "scales", "zeros":
            moved = weight._replace(**{field: unaligned(getattr(weight, field))})
            out = self.call(quantized_linear, x, moved)
            self.assert_same(out, expected_of(x, weight), narrowed=x.dtype, **rounding_of(x.dtype))

    @on_gpus
    def test_a_row_has_the_same_bits_in_any_batch_and_tile(self):
        for dtype, bits in zip(HALVES, [4, 8], strict=True):
            weight = random_weight(self.rng, 544, 8, bits, zeros=True)
            x = self.rng.normal(size=(20, 544)).astype(dtype)
            # Terms that cancel show the order of a sum, even after its rounding to 16 bits.
            for part in weight.words, weight.scales, weight.zeros:
                part[:, -2] = part[:, 0]
            weight.scales[:, [0, -2]] = 1
            x[:, :32], x[:, -64:-32], x[3, 7] = 2**12, -(2**12), np.nan
            whole = self.call(quantized_linear, x, weight)
            self.assertEqual(np.isnan(whole).any(1).nonzero()[0].tolist(), [3])
            for part, layout in zip(np.s_[11:12, 4:13, :17, 19:], LAYOUTS, strict=True):
                out = self.call(quantized_linear, layout(x[part]), weight)
                self.assert_same(out, whole[part])
            if not self.backend.is_card:  # the two emulated cards must agree too
                self.assert_same(whole, self.references.setdefault(bits, whole))

    def counts_of(self, rows, weight):
        placed = self.put(np.ones((rows, weight.in_features), BFLOAT16)), self.put(weight)
        with self.backend.emulator.counting() as counts:
            quantized_linear(*placed)
        return counts

    @on_backends("emulator-hopper")
    def test_one_launch_reads_the_weights_once_and_fills_an_h100(self):
        for rows, outputs, bits, blocks, tile_rows, reads in [
            (1, 4096, 4, 128, 16, 1),
            (16, 8192, 8, 128, 16, 1),
            (64, 4096, 4, 128, 32, 2),
        ]:
            weight = random_weight(self.rng, 32, outputs, bits, zeros=bits == 8)
            counts = self.counts_of(rows, weight)
            expected = dict(launches=1, blocks=blocks, waves=1, syncs=0, bank_conflicts=0)
            self.assertEqual({name: counts[name] for name in expected}, expected)
            stored = sum(part.nbytes for part in weight if isinstance(part, np.ndarray))
            # Each block also reads x, in whole tiles of rows.
            self.assertEqual(counts["loaded_bytes"], reads * stored + blocks * tile_rows * 32 * 2)

    @on_backends("emulator-hopper")
    def test_the_setting_gives_the_plain_kernel(self):
        weight = random_weight(self.rng, 32, 3, 4)
        self.assertGreater(self.counts_of(2, weight)["products"], 0)
        with mock.patch.dict(os.environ, FASTDEPLOY_PLAIN_KERNELS="1"):
            self.assertEqual(self.counts_of(2, weight)["products"], 0)


class Widening(OpTest):
    @on_gpus
    def test_a_lookup_of_every_row(self):
        for (inputs, bits), dtype in zip([(168, 4), (129, 8), (264, 8)], FLOATS, strict=True):
            table = random_weight(self.rng, inputs, 35, bits, 96, dtype=dtype, zeros=bits == 8)
            out = self.call(quantized_rows, i32(range(35)), table, 0, np.zeros(1, dtype))
            expected = reference.dequantize_weight(table).T.astype(np.float32).astype(dtype)
            np.testing.assert_array_equal(out, expected)

    @on_backends("emulator-hopper")
    def test_a_model_gives_many_rows_to_the_framework(self):
        from tests.emulator.device import EmulatedDevice

        for rows, order, is_own in (128, False, True), (129, False, False), (129, True, True):
            weight = random_weight(self.rng, 40, 9, 4, order=order)
            x = self.rng.normal(size=(rows, 40)).astype(np.float16)
            matrix = matrix_of(weight, EmulatedDevice(0), "float16")
            with self.backend.emulator.counting() as counts:
                out = self.get(matrix.multiply(self.put(x)))
            self.assertEqual(counts["products"] > 0, is_own)
            self.assert_same(out, expected_of(x, weight), narrowed=x.dtype, rtol=2**-10, atol=1e-3)


class Experts(OpTest):
    def make(self, tokens, dtype, bits=None, count=3, **parts):
        def stack(inputs, outputs):
            if bits:
                return random_weight(self.rng, inputs, outputs, bits, stack=[count], **parts)
            return (self.rng.normal(size=(count, outputs, inputs)) / inputs).astype(dtype)

        return dict(
            x=self.rng.normal(0, 2, (tokens, 40)).astype(dtype),
            experts=i32(self.rng.integers(-1, count, (tokens, 2))),
            weights=self.rng.random((tokens, 2), np.float32),
            gate_up=stack(40, 48),
            down=stack(24, 40),
        )

    @on_gpus
    def test_spans_of_every_length_give_a_token_the_same_bits(self):
        kinds = [
            (BFLOAT16, None, {}),
            (FLOATS[1], None, {}),
            (BFLOAT16, 4, {}),
            (FLOATS[1], 8, dict(zeros=True, order=True)),
        ]
        for dtype, bits, parts in kinds:
            given = self.make(40, dtype, bits, **parts)
            given["experts"][:35, 0] = 1  # which then has two of the longest spans
            out = self.call(moe_experts, **given)
            expected = reference.moe_experts(**given, round_x=False)
            self.assert_same(out, expected, narrowed=dtype, **rounding_of(dtype))
            for rows in np.s_[39:, 2:12, 15:35]:
                some = {name: given[name][rows] for name in ("x", "experts", "weights")}
                self.assert_same(self.call(moe_experts, **given | some), out[rows])

    @on_backends("emulator-hopper")
    def test_which_products_use_the_tensor_cores(self):
        """At these sizes each product is 96 instructions, for the two experts that are chosen."""
        for bits, products in (None, [0, 96, 192]), (4, [0, 192, 192]):
            for dtype, expected in zip(FLOATS, products, strict=True):
                given = self.make(1, dtype, bits, count=8) | {"experts": i32([[3, 6]])}
                placed = {name: self.put(value) for name, value in given.items()}
                with self.backend.emulator.counting() as counts:
                    moe_experts(**placed)
                self.assertEqual((counts["products"], counts["syncs"]), (expected, 0))
