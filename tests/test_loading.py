"""A build that does not fit its environment says so, with the command that mends it."""

import subprocess
import sys

import numpy as np
import pytest

from fastdeploy._binding import build, dlpack
from fastdeploy._binding.frameworks import Framework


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


def python(code, *args):
    result = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_importing_the_ops_changes_nothing():
    python(
        "import logging, os, signal, sys\n"
        "state = lambda: (dict(os.environ), logging.root.level, signal.getsignal(signal.SIGTERM))\n"
        "before = state()\n"
        "import fastdeploy.ops.gpu, fastdeploy.model_executor.ops.gpu, fastdeploy_ops.ops.gpu\n"
        "assert not {'paddle', 'torch', 'cupy'} & set(sys.modules) and state() == before"
    )


def test_llm_leaves_the_root_logger_alone():
    python(
        "import logging; logging.root.setLevel(logging.ERROR)\n"
        "from fastdeploy import LLM\n"
        "assert (logging.root.level, logging.root.handlers) == (logging.ERROR, [])"
    )


def test_a_build_for_another_paddle_does_not_fail_a_later_import_of_paddle():
    result = python(
        "import fastdeploy_native; fastdeploy_native.PADDLE = 'paddlepaddle 2.5.0'\n"
        "import fastdeploy.ops.gpu, paddle"
    )
    assert "RuntimeWarning: fastdeploy-ops was built for paddlepaddle 2.5.0" in result.stderr


@pytest.mark.skipif(bool(build.CUDA), reason="needs a build without CUDA")
def test_gpu_tensors_in_a_build_without_cuda():
    from tests.emulator.arrays import EmulatedArray

    binding = dlpack.Binding(Framework(EmulatedArray, EmulatedArray.to_capsule, None, None, None))
    ids, table = (EmulatedArray.of(np.zeros((1, 1), t), "hopper") for t in ("int64", "float32"))
    with pytest.raises(RuntimeError, match=r"built without CUDA.*FASTDEPLOY_CUDA=ON pip install"):
        binding.call("embedding_gather", (ids, table, 0))
