import itertools
import math

import numpy as np

from fastdeploy.ops.gpu import embedding_gather_backward, embedding_norms, embedding_renorm
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i64, on_backends

NORM_TYPES = [2.0, 1.0, 0.0, 0.5, 3.0, 40.0, -1.5, math.inf, -math.inf]
NORMS = {"rtol": 3e-6, "atol": 0}
EXTREME_IDS = [1, -1, 2, -(2**63), 2**63 - 1, 2**32 + 1]


def scaled(dtype):
    """The error of a norm, or one step of a 16-bit float."""
    return {"rtol": {"float32": 3e-6, "float16": 2**-10, "bfloat16": 2**-7}[dtype.name], "atol": 0}


class GatherBackwardTest(OpTest):
    @on_backends()
    def test_widths_dtypes_and_layouts(self):
        for width, dtype, layout in itertools.product([1, 7, 64, 300], FLOATS, LAYOUTS):
            ids = layout(self.rng.integers(0, 10, (2, 6)))
            out_grad = layout(self.rng.standard_normal((2, 6, width)).astype(dtype))
            self.check(embedding_gather_backward, ids, out_grad, 5, 3, 4)

    @on_backends()
    def test_shapes(self):
        for shape, dtype in itertools.product([(), (0,), (3, 0), (2, 1, 3, 4)], ["i4", "i8"]):
            ids = np.asarray(self.rng.integers(0, 6, shape), dtype)
            out_grad = f32(self.rng.standard_normal((*shape, 4)))
            self.check(embedding_gather_backward, ids, out_grad, 6)
            self.check(embedding_gather_backward, ids.T, np.moveaxis(out_grad.T, 0, -1), 6)
        self.check(embedding_gather_backward, i64([0]), f32([[1, 2]]), 0)
        self.check(embedding_gather_backward, i64([0]), f32([[]]), 2)

    @on_backends()
    def test_sums_keep_their_order_through_every_merge(self):
        for count in [8, 9, 32, 64, 65, 513, 1500]:
            ids = self.rng.zipf(1.5, count) - 1
            sizes = 10.0 ** self.rng.integers(-4, 5, (count, 1))
            out_grad = f32(self.rng.standard_normal((count, 4)) * sizes)
            self.check(embedding_gather_backward, ids, out_grad, 40)
            self.check(embedding_gather_backward, np.zeros_like(ids), out_grad, 1)

    @on_backends("numpy", "paddle")
    def test_a_table_large_enough_for_threads(self):
        out_grad = f32(self.rng.standard_normal((3000, 520)))
        self.check(embedding_gather_backward, self.rng.integers(0, 4000, 3000), out_grad, 4000)

    @on_backends()
    def test_halves_are_summed_in_float32(self):
        for dtype in FLOATS[1:]:
            out_grad = f32([[2048]] + [[1]] * 16).astype(dtype)
            grad = self.call(embedding_gather_backward, np.zeros(17, np.int64), out_grad, 1)
            self.assertEqual(float(grad[0, 0]), 2064)

    @on_backends()
    def test_foreign_ids_and_padding_are_skipped(self):
        ids, out_grad = i64(EXTREME_IDS), f32([[1]] + [[np.nan]] * 5)
        self.assertEqual(
            self.call(embedding_gather_backward, ids, out_grad, 2).tolist(), [[0], [1]]
        )
        self.assertEqual(self.call(embedding_gather_backward, ids, out_grad, 3, 0, 2).sum(), 1)
        self.check(embedding_gather_backward, ids, np.ones((6, 1), np.float32), 2, 2**63 - 2, 0)

    @on_backends()
    def test_bad_arguments(self):
        ids, grad = i64([0]), f32([[1]])
        for error, message, arguments in [
            (TypeError, "ids must have dtype int32 or int64", (grad[0], grad, 1)),
            (TypeError, "out_grad must have dtype .* got float64", (ids, grad.astype("f8"), 1)),
            (ValueError, "out_grad must have 2 dimensions, .* got 1", (ids, grad[0], 1)),
            (ValueError, "out_grad must have size 2 in dimension 0", (i64([0, 0]), grad, 1)),
            (ValueError, "rows must be 0 to 2147483647, got -1", (ids, grad, -1)),
            (ValueError, "rows must be 0 to 2147483647, got 2147483648", (ids, grad, 2**31)),
            (ValueError, "vocab_start must be 0 or more", (ids, grad, 1, -1)),
            (ValueError, "padding_idx must be 0 or more, got -1", (ids, grad, 1, 0, -1)),
        ]:
            pattern = f"embedding_gather_backward: {message}"
            self.assert_refused(error, pattern, embedding_gather_backward, *arguments)

    def test_too_many_ids_are_refused(self):
        ids = np.broadcast_to(i64(0), [2**31])
        with self.assertRaisesRegex(ValueError, "ids must have at most 2147483647 elements"):
            embedding_gather_backward(ids, np.broadcast_to(f32(0), [2**31, 1]), 1)


class NormsTest(OpTest):
    @on_backends()
    def test_every_norm_type(self):
        for p, width in itertools.product(NORM_TYPES, [0, 1, 7, 64, 601]):
            weight = f32(self.rng.standard_normal((4, width)))
            weight[1, ::3] = 0
            self.check(embedding_norms, i64([[2, 3, 9], [5, 1, 3]]), weight, p, 2, tolerance=NORMS)

    @on_backends()
    def test_dtypes_and_layouts(self):
        for dtype, layout in itertools.product(FLOATS, LAYOUTS):
            weight = layout(self.rng.standard_normal((3, 72)).astype(dtype))
            self.check(embedding_norms, layout(i64(EXTREME_IDS)), weight, tolerance=NORMS)

    @on_backends()
    def test_extreme_values(self):
        rows = [[3e30, 4e30], [3e-30, 4e-30], [0, 0], [np.inf, 1], [np.nan, 1], [1, np.nan]]
        for p in [2.0, 1.0, 0.0, 3.0, -1.0, math.inf, -math.inf]:
            self.check(embedding_norms, np.arange(6), f32(rows), p, tolerance=NORMS)


class RenormTest(OpTest):
    @on_backends()
    def test_every_norm_type(self):
        for p in NORM_TYPES:
            weight = f32(self.rng.standard_normal((8, 37)))
            weight[::2, 0] *= p != 0
            ids = self.rng.permutation(24) % 6
            limit = float(np.unique(embedding_norms(ids, weight, p))[:2].mean())
            self.check(embedding_renorm, ids, weight, limit, p, tolerance=NORMS)

    @on_backends()
    def test_widths_dtypes_and_layouts(self):
        for width, dtype, layout in itertools.product([1, 7, 64, 600], FLOATS, LAYOUTS):
            weight = layout(self.rng.uniform(0.1, 2, (6, width)).astype(dtype))
            ids = layout(self.rng.integers(0, 10, (2, 5)))
            self.check(embedding_renorm, ids, weight, width**0.5, 2.0, 3, tolerance=scaled(dtype))

    @on_backends()
    def test_a_repeated_id_is_scaled_once_by_its_first_norm(self):
        ids = self.rng.integers(0, 50, 600)
        norms = f32(self.rng.uniform(0.5, 4, 600))
        weight = np.ones((60, 5), np.float32)
        self.check(embedding_renorm, ids, weight, 1.0, norms=norms, tolerance=NORMS)

    @on_backends()
    def test_the_limit_is_strict_and_the_epsilon_counts(self):
        for row, limit, expected in [([3, 4], 5, [3, 4]), ([0, 3e-7], 1e-7, [0, 0.75e-7])]:
            weight = self.put(f32([row]))
            embedding_renorm(self.put(i64([0])), weight, limit)
            np.testing.assert_allclose(self.get(weight)[0], expected, rtol=1e-6 * (limit != 5))

    @on_backends()
    def test_edges(self):
        weight = f32([[np.nan, 9], [np.inf, 9], [6, 8]])
        self.check(embedding_renorm, np.arange(3), weight.copy(), 5.0, tolerance=NORMS)
        self.check(embedding_renorm, i64(EXTREME_IDS), f32([[6], [8]]), 0.0)
        self.check(embedding_renorm, i64([]), weight, 1.0)
        self.check(embedding_renorm, i64([0]), np.zeros((0, 2), np.float32), 1.0)

    @on_backends()
    def test_bad_arguments(self):
        ids, weight = i64([0]), f32([[9]])
        for error, message, arguments in [
            (ValueError, "max_norm must be 0 or more, got -1", (-1.0,)),
            (ValueError, "max_norm must be 0 or more, got nan", (math.nan,)),
            (TypeError, "max_norm must be .* got NoneType", (None,)),
            (ValueError, "norm_type must be a number, got nan", (1.0, math.nan)),
            (ValueError, r"norms must have shape \[1\], got \[2\]", (1.0, 2.0, 0, f32([1, 2]))),
        ]:
            pattern = f"embedding_renorm: {message}"
            self.assert_refused(error, pattern, embedding_renorm, ids, weight, *arguments)
