"""Every op under each of PyTorch's tracers, on random calls."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from fastdeploy._binding import dlpack
from tests.backends import Torch
from tests.fuzz.current_calls import OPS, AllCalls
from tests.fuzz.oracle import WRAPPERS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Call(torch.nn.Module):
    """A valid call with no empty tensor, as a function of its tensors. It returns them too."""

    def __init__(self, name, first_seed=0):
        super().__init__()
        self.op = WRAPPERS[name]
        for seed in range(first_seed, first_seed + 100):
            given = getattr(AllCalls(np.random.default_rng(seed)), name)()
            self.arrays = {k: v for k, v in given.items() if isinstance(v, np.ndarray)}
            if all(array.size for array in self.arrays.values()):
                break
        self.names = list(self.arrays)
        self.others = {k: v for k, v in given.items() if k not in self.arrays}

    def inputs(self):
        return tuple(Torch("cpu").put(array.copy()) for array in self.arrays.values())

    def forward(self, *tensors):
        result = self.op(**dict(zip(self.names, tensors, strict=True)), **self.others)
        outputs = [result] if isinstance(result, torch.Tensor) else list(result or [])
        return tuple(each.clone() for each in [*outputs, *tensors] if torch.is_tensor(each))

    def run(self, function):
        tensors = self.inputs()
        torch.manual_seed(0)
        return [*function(*tensors), *tensors]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastdeploy":
            self.calls.append((op, [x.clone() if torch.is_tensor(x) else x for x in args]))
        return op(*args, **kwargs or {})


TRACERS = {
    "compile": lambda call: torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager"),
    "export": lambda call: torch.export.export(call, call.inputs()).module(),
    "make_fx": lambda call: make_fx(call)(*call.inputs()),
    "jit.trace": lambda call: torch.jit.trace(call, call.inputs(), check_trace=False),
}


@pytest.mark.parametrize("name", OPS)
def test_a_traced_call_gives_the_eager_result(name):
    call = Call(name)
    expected = call.run(call)
    torch.compiler.reset()
    for kind, trace in TRACERS.items():
        actual = call.run(trace(call))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=kind)


EAGER_CHECKS = "test_schema", "test_autograd_registration", "test_faketensor"


def test_opcheck():
    checked = set()
    for name in OPS:
        has_forms = name.startswith(("sample", "verify_drafts", "selective_scan"))
        for first_seed in range(40 if has_forms else 1):
            call = Call(name, first_seed)
            with Recorder() as recorder:
                call.run(call)
            for op, args in recorder.calls:
                if op._opname not in checked:
                    checked.add(op._opname)
                    # The test above has compiled the first call, which is the slowest check.
                    options = {} if first_seed else {"test_utils": EAGER_CHECKS}
                    torch.library.opcheck(op, args, **options)
    # These run only between Paddle's collectives.
    assert set(dlpack.op_names()) - checked == {"sample_shard", "sample_shard_from_buffer"}
