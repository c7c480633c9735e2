"""The comparison that the op tests rest on can fail."""

from unittest import mock

import numpy as np

from fastdeploy.ops.gpu import gated_rms_norm, token_logprobs
from tests.parity import OpTest, i64


class Comparison(OpTest):
    def check_with_results_as(self, dtype, op, *args):
        def get(result):
            is_result = not any(result is given for given in args)
            return result.astype(dtype) if is_result and result.dtype.kind == "f" else result

        self.backend = mock.Mock(put=lambda array: array, get=get, is_card=False)
        self.check(op, *args, tolerance=dict(rtol=1e-2))

    def test_a_close_result_of_another_dtype_fails(self):
        x = np.ones((1, 4), np.float16)
        for right, op, args in [
            (np.float16, gated_rms_norm, (x, x, x[0])),
            (np.float32, token_logprobs, (x, i64([0]))),
        ]:
            self.check_with_results_as(right, op, *args)
            for wrong in {np.float16, np.float32, np.float64} - {right}:
                with self.assertRaisesRegex(AssertionError, "dtype"):
                    self.check_with_results_as(wrong, op, *args)
