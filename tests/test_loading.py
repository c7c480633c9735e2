"""A build that does not fit its environment says so, with the command that mends it."""

import subprocess
import sys

import numpy as np
import pytest

from fastdeploy._frameworks import Framework
from fastdeploy._native import build, dlpack


def import_error_of(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    return result.stderr[result.stderr.rindex("\nImportError: ") :]


def test_a_checkout_that_was_never_built():
    error = import_error_of(
        "import sys; sys.modules['fastdeploy_native'] = None; import fastdeploy.ops.gpu"
    )
    assert "not built in this environment" in error
    assert "pip install ." in error


@pytest.mark.parametrize(
    ("built_for", "named"),
    [("paddlepaddle 2.5.0", "paddlepaddle 2.5.0"), ("", "use without Paddle")],
)
def test_a_build_for_another_paddle(built_for, named):
    error = import_error_of(
        f"import fastdeploy_native, paddle; fastdeploy_native.PADDLE = '{built_for}'\n"
        "from fastdeploy.ops.gpu import sample; sample(paddle.ones([1, 2]))"
    )
    assert f"was built for {named}, but this is {build.PADDLE}" in error
    assert "pip install --no-build-isolation" in error


@pytest.mark.skipif(bool(build.CUDA), reason="needs a build without CUDA")
def test_gpu_tensors_in_a_build_without_cuda():
    from tests.emulator.arrays import EmulatedArray

    binding = dlpack.Binding(Framework(EmulatedArray, EmulatedArray.to_capsule, None, None, None))
    ids, table = (EmulatedArray.of(np.zeros((1, 1), t), "hopper") for t in ("int64", "float32"))
    with pytest.raises(RuntimeError, match=r"built without CUDA.*FASTDEPLOY_CUDA=ON pip install"):
        binding.call("embedding_gather", (ids, table, 0))
