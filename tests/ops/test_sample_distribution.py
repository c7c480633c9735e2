"""`sample`'s frequencies beside the exact distribution."""

import unittest

import numpy as np
from scipy.stats import chisquare

from benchmarks.logits import real_rows
from fastdeploy import reference
from fastdeploy.ops.gpu import sample


def draws(row, count, **options):
    options = {
        name: np.broadcast_to(value, (count, value.shape[1])) if np.ndim(value) else value
        for name, value in options.items()
    }
    return sample(np.broadcast_to(row, (count, len(row))), seed=11, **options)


class Frequencies(unittest.TestCase):
    def assert_follows(self, ids, probabilities):
        counts = np.bincount(ids, minlength=len(probabilities))
        self.assertEqual(counts[probabilities == 0].sum(), 0, "a token left the support")
        expected = probabilities * len(ids)
        # Rare tokens share one bin, together with the rarest of the others.
        own_bin = expected > expected[expected >= 10].min()
        if own_bin.any():
            binned = [np.append(x[own_bin], x[~own_bin].sum()) for x in (counts, expected)]
            self.assertGreater(chisquare(*binned).pvalue, 1e-4)

    def test_real_rows(self):
        for row in real_rows():
            for options in [dict(top_k=50, top_p=0.9), dict(top_p=0.9), dict(min_p=0.01), {}]:
                exact = reference.sampling_distribution(row[None], temperature=0.8, **options)
                self.assert_follows(draws(row, 5000, temperature=0.8, **options), exact[0])

    def test_ids_of_one_tile_are_independent(self):
        """A tile's clocks share a draw, which would show first in a row of a tile or two."""
        row = np.linspace(0, 6, 100, dtype=np.float32)
        self.assert_follows(draws(row, 400000), reference.sampling_distribution(row[None])[0])

    def test_positions_are_independent(self):
        rows = np.zeros((100000, 10), np.float32)
        ids = sample(rows, seed=np.full(len(rows), 3), position=np.arange(len(rows)))
        self.assert_follows(ids[::2] * 10 + ids[1::2], np.full(100, 0.01))
