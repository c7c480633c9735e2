"""FastDeploy's samplers."""

import numpy as np
from scipy.special import softmax

from benchmarks.logits import real_rows
from fastdeploy.ops.gpu import min_p_sampling, rejection_top_p_sampling, top_k_renorm_probs
from tests.parity import LAYOUTS, OpTest, f32, i64, on_backends, on_kernels

EXAMPLE = f32([[0.5, 0.3, 0.1, 0.1]])
REAL = softmax(real_rows()[::2], axis=1)
DEAD = f32([[np.nan, 1, 0], [0, 0, 0], [np.inf, 1, 0], [-1, -2, -3], [-1, 2, 0]])
CLOSE = dict(rtol=1e-6, atol=0)


class Rejection(OpTest):
    def draws(self, probs, top_p, top_k=None, count=200):
        top_k = None if top_k is None else i64([top_k] * count)
        probs, top_p = np.tile(f32(probs), (count, 1)), f32([top_p] * count)
        return self.check(rejection_top_p_sampling, probs, top_p, top_k, 1).ravel().tolist()

    @on_kernels
    def test_the_boundary_token_has_its_full_weight(self):
        draws = self.draws(EXAMPLE, 0.6, count=800)
        self.assertEqual(set(draws), {0, 1})
        self.assertAlmostEqual(np.mean(draws), 3 / 8, delta=0.06)

    @on_kernels
    def test_ties_at_a_cut_all_stay(self):
        self.assertEqual(set(self.draws(EXAMPLE, 0.85)), {0, 1, 2, 3})
        self.assertEqual(set(self.draws(EXAMPLE, 1, top_k=3)), {0, 1, 2, 3})

    @on_kernels
    def test_both_limits_refer_to_the_whole_row(self):
        self.assertEqual(set(self.draws(EXAMPLE, 0.6, top_k=2)), {0, 1})

    @on_kernels
    def test_top_p_near_zero(self):
        for top_p in [0, 1e-9]:
            self.assertEqual(set(self.draws([0.2, 0.5, 0.3], top_p, count=30)), {1})

    @on_kernels
    def test_removed_mass_goes_to_no_token(self):
        self.assertAlmostEqual(np.mean(self.draws([0.1, 0.1, 0, 0], 1, count=800)), 0.5, delta=0.06)

    @on_backends()
    def test_real_rows(self):
        for layout, top_k in zip(LAYOUTS, [None, 50, 3000, -1], strict=True):
            top_k = top_k and i64([[top_k]] * 6)
            self.check(rejection_top_p_sampling, layout(REAL), f32([[0.9]] * 6), top_k, 5)

    @on_backends()
    def test_dead_rows(self):
        ids = self.check(rejection_top_p_sampling, DEAD, f32([0.9] * 5), None, 1)
        self.assertEqual(ids.ravel().tolist(), [-1, -1, -1, -1, 1])

    @on_backends()
    def test_seeds(self):
        args = np.ones((8, 999), np.float32), f32([1] * 8), None
        first, second = (self.call(rejection_top_p_sampling, *args, -1).tolist() for _ in range(2))
        self.assertNotEqual(first, second)
        self.check(rejection_top_p_sampling, *args, np.array(7))

    @on_backends()
    def test_refusals(self):
        op = rejection_top_p_sampling
        self.assert_refused(TypeError, "We take the form", op, EXAMPLE.astype(np.float16), f32([1]))
        self.assert_refused(ValueError, "top_p must have shape", op, REAL, f32([1]))


class Filters(OpTest):
    @on_backends()
    def test_top_k_examples(self):
        out = self.check(top_k_renorm_probs, np.tile(EXAMPLE, (2, 1)), i64([2, 3]), tolerance=CLOSE)
        np.testing.assert_allclose(out, [[0.625, 0.375, 0, 0], EXAMPLE[0]], rtol=1e-6)

    @on_backends()
    def test_top_k_copies_rows_that_it_cannot_cut(self):
        probs = np.tile(f32([2, 1, 0, 0]), (4, 1))
        self.assert_same(self.check(top_k_renorm_probs, probs, i64([0, -1, 4, 3])), probs)
        self.check(top_k_renorm_probs, DEAD, i64([1] * 5))

    @on_backends()
    def test_min_p_keeps_equality(self):
        out = self.check(min_p_sampling, f32([[0.5, 0.25, 0.2]]), f32([0.5]))
        self.assertEqual(out.tolist(), [[0.5, 0.25, 0]])
        self.check(min_p_sampling, DEAD, f32([0.5] * 5))

    @on_backends()
    def test_real_rows(self):
        for layout in LAYOUTS[:3]:
            self.check(top_k_renorm_probs, layout(REAL), i64([50, 1, 2000, 0, 9]), tolerance=CLOSE)
            self.check(min_p_sampling, layout(REAL), f32([[0.05], [0], [1], [1e-4]]))

    @on_backends()
    def test_an_empty_batch(self):
        self.check(min_p_sampling, EXAMPLE[:0], f32([]))
        self.check(top_k_renorm_probs, EXAMPLE[:0], i64([]))
