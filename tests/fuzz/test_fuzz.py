"""Every op on random calls, most of them spoiled.

A call gives the reference's result, or raises and leaves its arguments alone. On a GPU that checks
no contents, it still touches no memory but its own, and reports only what the check would refuse.
FASTDEPLOY_FUZZ_CASES=FIRST:END picks the cases of each op, and scripts/sanitize runs them under the
sanitizers.
"""

import inspect
import os
import sys
import zlib
from unittest import mock

import numpy as np

from fastdeploy._binding import dispatch, dlpack, parameters_of
from fastdeploy.ops.gpu import _compiled
from tests.fuzz.current_calls import OPS, AllCalls
from tests.fuzz.damage import DAMAGES
from tests.fuzz.oracle import WRAPPERS, OracleTest, is_panels, map_arrays
from tests.parity import LAYOUTS, on_backends

CASES = range(*map(int, os.environ.get("FASTDEPLOY_FUZZ_CASES", "0:30").split(":")))


def make_case(name, number):
    """The arguments, and whether they were spoiled."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), number])
    call = getattr(AllCalls(rng), name)()
    count = rng.integers(4)
    for _ in range(count):
        if any(isinstance(value, np.ndarray) for value in call.values()):
            DAMAGES[rng.integers(len(DAMAGES))](rng, call)

    def laid_out(array):
        layout = LAYOUTS[rng.integers(len(LAYOUTS))]
        return array if is_panels(name, array) and count == 0 else layout(array)

    return map_arrays(call, laid_out), count > 0


class Fuzz(OracleTest):
    def test_every_op_is_covered(self):
        # These run inside other wrappers, but the last, which gets no input but its own messages.
        inner = {"logprobs", "processed_logprobs", "sample_shard"}
        names = {name for name in dlpack.op_names() if not dlpack.first_form(name)}
        self.assertEqual(names - set(OPS), inner)

    def test_every_wrapper_passes_each_argument_where_its_op_has_that_name(self):
        for name in OPS:
            given = getattr(AllCalls(np.random.default_rng(1)), name)()
            home = sys.modules[inspect.unwrap(WRAPPERS[name]).__module__]
            seen = mock.Mock(wraps=dispatch.call)
            with mock.patch.object(_compiled, "call", seen), mock.patch.dict(vars(home), call=seen):
                WRAPPERS[name](**given)
            op, *values = seen.call_args_list[0].args
            if op in dispatch.FORMS:
                op, values = dispatch._shortest_form(op, values)
            passed = dict(zip((each.name for each in parameters_of(op)), values, strict=True))
            for key, value in given.items():
                if isinstance(value, np.ndarray) and any(value is each for each in values):
                    self.assertIs(passed.get(key), value, f"{name}: {key}")

    def test_a_declaration_that_its_op_does_not_match_fails_the_import(self):
        def embedding_gather(ids, table, vocab_start): ...

        with self.assertRaisesRegex(ImportError, "do not both have table, weight"):
            _compiled.compiled()(embedding_gather)

    def run_case(self, name, number):
        call, is_spoiled = make_case(name, number)
        self.check_call(name, call, map_arrays(call, self.put), may_refuse=is_spoiled)


def _test_of(name):
    @on_backends("numpy", "emulator")
    def test(self):
        for number in CASES:
            try:
                self.run_case(name, number)
            except Exception as error:
                raise AssertionError(f"FASTDEPLOY_FUZZ_CASES={number}:{number + 1}") from error

    return test


for _name in OPS:
    setattr(Fuzz, f"test_{_name}", _test_of(_name))
