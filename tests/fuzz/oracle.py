"""Judges any call of any op, valid or not."""

import contextlib
import functools
import os
import warnings
from unittest import mock

import ml_dtypes
import numpy as np

from fastdeploy import reference
from fastdeploy.ops import gpu
from fastdeploy.ops.gpu import _current, for_layers
from fastdeploy.reference import _current as current_references
from fastdeploy.reference import _layers as layer_references
from tests.parity import FLOATS, OpTest, result_dtype

WRAPPERS = vars(for_layers) | vars(_current) | vars(gpu)
REFERENCES = vars(layer_references) | vars(current_references) | vars(reference)


def _taking_fields(op, name):
    """`op`, with the fields of its QuantizedWeight as arguments of their own."""

    @functools.wraps(op)
    def spread(**call):
        fields = [call.pop(field) for field in gpu.QuantizedWeight._fields]
        return op(**call, **{name: gpu.QuantizedWeight(*fields)})

    return spread


for _table in WRAPPERS, REFERENCES:
    for _op, _name in ("quantized_linear", "weight"), ("quantized_rows", "table"):
        _table[_op] = _taking_fields(_table[_op], _name)
# The names that ops run under when they are given their later arguments.
FORMS = {
    "paged_attention": "cached_attention",
    "windowed_attention": "cached_attention",
    "add_offset_norm": "add_norm",
    "split_paired_heads": "split_heads",
}
# The absolute error allowed beside rounding to the dtype. All other ops are exact.
APPROXIMATE = {
    "sample_with_logprobs": 2e-6,
    "token_logprobs": 2e-6,
    "top_k_renorm_probs": 0,
    "linear": 0,
    "rescale": 1e-5,
    "norm_heads": 1e-5,
    "moe_route": 1e-6,
    "moe_experts": 1e-5,
    "panel_linear": 0,
    "quantized_linear": 1e-5,
    "quantized_rows": 0,
    "decay_rates": 0,
    "embedding_norms": 0,
    "embedding_renorm": 0,
    "causal_conv1d": 1e-5,
    "selective_scan": 1e-4,
    "gated_delta_rule": 1e-5,
    "gate": 1e-5,
    "gated_rms_norm": 1e-5,
    "cached_attention": 1e-5,
    "rotary_angles": 1e-6,
    "activate": 1e-5,
    "add_norm": 1e-5,
    "split_heads": 1e-5,
}
for _table in WRAPPERS, REFERENCES, APPROXIMATE:
    _table |= {form: _table[op] for form, op in FORMS.items()}
# Where exact arithmetic gives no finite number, these may give any value.
NETWORK_OPS = set(APPROXIMATE) - {"sample_with_logprobs", "token_logprobs", "top_k_renorm_probs"}


def is_panels(name, array):
    """They must be contiguous, where every other argument may have any strides."""
    is_quantized = name.startswith("quantized_") and (np.ndim(array) > 2 or is_order(array))
    return is_quantized or (name in ("panel_linear", "panel_rows") and np.ndim(array) == 3)


def is_order(array):
    return np.ndim(array) == 1 and array.dtype == np.int32


def map_arrays(call, function):
    """Applies `function` once to each array, so that aliases stay aliases."""
    arrays = {id(value): value for value in call.values() if isinstance(value, np.ndarray)}
    mapped = {key: function(array) for key, array in arrays.items()}
    return {name: mapped.get(id(value), value) for name, value in call.items()}


class OracleTest(OpTest):
    def assert_close(self, name, actual, expected, what, narrowed=np.float32):
        if isinstance(expected, list | tuple):
            for index, pair in enumerate(zip(actual, expected, strict=True)):
                self.assert_close(name, *pair, f"{what} {index}", narrowed)
        elif isinstance(expected, int | None) or actual.dtype not in FLOATS:
            self.assert_same(actual, expected, what)
        else:
            step = ml_dtypes.finfo(actual.dtype)
            tolerance = dict(rtol=0)
            if name in APPROXIMATE:
                atol = APPROXIMATE[name] + float(step.smallest_subnormal)
                tolerance = dict(rtol=1e-5 + float(step.eps), atol=atol)
            if name in NETWORK_OPS:
                expected = np.where(np.isfinite(expected), expected, actual)
            self.assert_same(actual, expected, what, narrowed, **tolerance)

    def check_call(self, name, call, placed, may_refuse):
        """`call` has the NumPy arguments, and `placed` the back end's copies."""
        op = WRAPPERS[name]
        may_refuse |= self.backend.is_gpu and name.startswith("panel_")
        arrays = [key for key, value in call.items() if isinstance(value, np.ndarray)]
        try:
            with mock.patch.dict(os.environ, FASTDEPLOY_CHECK_INPUTS="1"):
                result = self.get(op(**placed))
        except (TypeError, ValueError) as error:
            self.assertTrue(may_refuse, error)
            self.assertRegex(str(error), r"^[a-z0-9_]+: ", "the error names no op")
            for key in arrays:
                self.assert_same(self.get(placed[key]), call[key], f"{key} after an error")
            with contextlib.suppress(TypeError, ValueError):
                op(**placed)
            self.assertRegex(self.take_report(), r"^$|an earlier call of \w+ on GPU")
            return
        self.assertEqual(self.take_report(), "", "a kernel reports what its op accepts")

        copies = map_arrays(call, np.copy)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            on_gpu = self.backend.is_gpu and name == "quantized_linear"
            expected = REFERENCES[name](**copies, **{"round_x": False} if on_gpu else {})
            self.assert_close(name, result, expected, "result", result_dtype(op, call))
            for key in arrays:
                self.assert_close(name, self.get(placed[key]), copies[key], key)
