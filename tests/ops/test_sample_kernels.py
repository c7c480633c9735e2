"""The GPU's kernel for a small top-k, and its scan of rows that start off a 16-byte boundary."""

import itertools
import os
from unittest import mock

import numpy as np

from benchmarks.logits import flat_rows, real_rows
from fastdeploy.ops.gpu import sample
from tests.ops.test_sample import pack_mask
from tests.parity import FLOATS, OpTest, f32, i64, on_backends

on_gpus = on_backends("emulator", "paddle-gpu", "torch-gpu")
# The least that have their ends peeled: of whole tiles, and with a ragged last one.
DENSE, ODD = 2112, 2119


class TopKKernel(OpTest):
    @on_gpus
    def test_dtypes_widths_and_options(self):
        for dtype, (width, k) in itertools.product(FLOATS, [(DENSE, 1), (ODD, 8), (33001, 128)]):
            options = dict(temperature=f32([0.8, 0, 5, 1e-30]), top_p=f32([0.9, 0.5, 1, 0.3]))
            options |= dict(min_p=f32([0, 0, 0.7, 0]), seed=np.arange(4), position=i64([9] * 4))
            self.check(sample, real_rows(width)[4:].astype(dtype), top_k=k, **options)

    @on_gpus
    def test_it_keeps_exactly_k_and_cuts_at_top_p(self):
        rows = np.full((60, ODD), -50, np.float32)
        ids = [ODD - 1, 7, ODD - 8, 1000]  # the ragged tile, and the one that it overlaps
        rows[:, ids] = np.log([0.3, 0.27, 0.23, 0.2])
        for k, top_p, kept in [(3, 1, 3), (8, 0.57 - 1e-5, 2), (8, 0.57 + 1e-5, 3), (2, 0.52, 1)]:
            drawn = self.check(sample, rows, top_k=k, top_p=top_p, seed=1)
            self.assertEqual(set(drawn.tolist()), set(ids[:kept]))

    @on_gpus
    def test_rows_of_few_tokens_or_none(self):
        for width, dtype in [(DENSE, FLOATS[2]), (ODD, FLOATS[1])]:
            rows = flat_rows(6, width)
            rows[0], rows[1, 3:], rows[2, -1], rows[3, 70] = -np.inf, -np.inf, np.nan, np.nan
            rows[4, [99, 2000]] = np.inf
            options = dict(temperature=f32([1] * 5 + [-1]), top_k=8, top_p=0.9, seed=2)
            ids = self.check(sample, rows.astype(dtype), **options)
            self.assertEqual(ids[[0, 2, 3, 4, 5]].tolist(), [-1, -1, -1, 99, -1])

    @on_gpus
    def test_rows_that_overflow_the_list(self):
        ids = np.arange(33001)
        rows = f32([0 * ids, ids / 1e4, -ids / 1e4, ids % 2**14 / 1e4, ids % 2])
        for k in [50, 128]:
            self.check(sample, rows, top_k=k, top_p=0.9, seed=k)

    @on_backends("emulator-hopper")
    def test_it_takes_fewer_barriers_than_the_general_kernel(self):
        for width, (plain, barriers) in itertools.product([50257, 50264], [("0", 8), ("1", 10)]):
            rows = real_rows(width)[3:5].astype(FLOATS[2])
            with mock.patch.dict(os.environ, FASTDEPLOY_PLAIN_KERNELS=plain):
                self.check(sample, rows, top_k=50, top_p=0.9, seed=0)
                with self.backend.emulator.counting() as counts:
                    self.call(sample, rows, top_k=50, top_p=0.9, seed=0)
            self.assertEqual((counts["launches"], counts["barriers"]), (1, barriers))
            self.assertLessEqual(counts["loaded_bytes"] / rows.nbytes, 1.3)


class PeeledRows(OpTest):
    def places(self):
        """With an odd width, these rows put an id at each end of a tile at each alignment."""
        places = np.repeat([0, 1, 3, 6, 7, 8, 55, 56, 57, 60, 62, 63], 8)
        ids = self.rng.choice([0, 5, 31, 32], len(places)) * 64 + places
        return np.append(ids, range(ODD - 8, ODD))

    @on_gpus
    def test_the_best_token_is_found_anywhere(self):
        ids = self.places()
        rows = flat_rows(len(ids), ODD)
        rows[range(len(ids)), ids] = 9
        for dtype, k in zip(FLOATS, [None, 1, None], strict=True):
            found = self.call(sample, rows.astype(dtype), temperature=0, top_k=k, seed=0)
            self.assert_same(found, ids)

    @on_gpus
    def test_an_edit_hides_its_id_and_no_neighbour(self):
        ids = self.places()
        decoys = np.minimum(ids[:, None] + [-1, 1], ODD - 1) % ODD
        decoys[-1] = 0
        rows = flat_rows(len(ids), ODD)
        np.put_along_axis(rows, decoys, 20, axis=1)
        rows[range(len(ids)), ids] = 9
        for dtype, edits in [
            (FLOATS[2], dict(bitmask=pack_mask(rows < 20))),
            (FLOATS[0], dict(bitmask=pack_mask(rows < 20))),
            (FLOATS[1], dict(bias_ids=decoys, bias_values=f32([-15, -15]))),
        ]:
            found = self.call(sample, rows.astype(dtype), temperature=0, seed=0, **edits)
            self.assert_same(found, ids)
