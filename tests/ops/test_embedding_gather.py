import itertools

import numpy as np

from fastdeploy.ops.gpu import embedding_gather
from fastdeploy.ops.gpu.for_layers import embedding_checked_ids
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i64, on_backends


class EmbeddingGatherTest(OpTest):
    @on_backends()
    def test_widths_dtypes_and_layouts(self):
        for width, dtype, layout in itertools.product([1, 7, 64, 1100], FLOATS, LAYOUTS):
            weight = layout(self.rng.standard_normal((9, width)).astype(dtype))
            self.check(embedding_gather, layout(self.rng.integers(-2, 14, (2, 5))), weight, 3)

    @on_backends()
    def test_id_shapes(self):
        weight = self.rng.standard_normal((6, 5)).astype(np.float32)
        for shape, dtype in itertools.product([(), (0,), (3, 0), (2, 1, 3, 4)], ["i4", "i8"]):
            ids = np.asarray(self.rng.integers(0, 6, shape), dtype)
            self.check(embedding_gather, ids, weight)
            self.check(embedding_gather, ids.T, weight)

    @on_backends()
    def test_many_rows(self):
        weight = self.rng.standard_normal((50, 512)).astype(np.float32)
        self.check(embedding_gather, self.rng.integers(0, 50, 700), weight)

    @on_backends()
    def test_foreign_ids_give_zero_rows(self):
        ids = i64([1, -1, 2, -(2**63), 2**63 - 1, 2**32 + 1])
        out = self.call(embedding_gather, ids, f32([[1], [2]]))
        self.assertEqual(out.ravel().tolist(), [2, 0, 0, 0, 0, 0])
        self.check(embedding_gather, ids, f32([[1], [2]]), 2**63 - 2)
        self.check(embedding_gather, ids, np.zeros((0, 3), np.float32))

    @on_backends()
    def test_uneven_shards_sum_to_the_whole(self):
        ids, table = i64([4, 2, 0]), f32([[1], [2], [3], [4], [5]])
        shards = [self.call(embedding_gather, ids, table[s : s + 3], s) for s in (0, 3)]
        self.assertEqual(sum(shards).ravel().tolist(), [5, 3, 1])

    @on_backends()
    def test_bad_arguments(self):
        ids, weight = i64([0]), f32([[1]])
        for error, message, arguments in [
            (TypeError, "ids must have dtype int32 or int64, got float32", (weight, weight)),
            (TypeError, "weight must have dtype .* got float64", (ids, weight.astype("f8"))),
            (ValueError, r"weight must have shape \[any, any\], got \[1\]", (ids, weight[0])),
            (TypeError, "weight must be a tensor .* got list", (ids, [[1.0]])),
            (TypeError, "vocab_start must be an int, got float", (ids, weight, 1.5)),
            (ValueError, "vocab_start must be 0 or more, got -1", (ids, weight, -1)),
            (TypeError, "the first argument must be .* got list", ([0], weight)),
        ]:
            self.assert_refused(error, f"embedding_gather: {message}", embedding_gather, *arguments)

    @on_backends()
    def test_checked_ids(self):
        for layout, dtype in itertools.product(LAYOUTS, ["i4", "i8"]):
            ids = layout(np.array([[0, 4], [2, 3]], dtype))
            self.assert_same(self.call(embedding_checked_ids, ids, 5), i64(ids))
        # A GPU checks these too, with no setting.
        for bad in [5, -1, 2**32]:
            with self.assertRaisesRegex(ValueError, f"0 to 4, got {bad} at flat index 2"):
                self.call(embedding_checked_ids, i64([[0, 4], [bad, 3]]), 5)
