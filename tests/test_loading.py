"""A build that does not fit its environment says so, with the command that mends it."""

import subprocess
import sys
from pathlib import Path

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


def test_a_pytorch_that_is_too_old_stops_only_its_own_tensors():
    error = import_error_of(
        "import sys, types, numpy as np\n"
        "sys.modules['torch'] = torch = types.SimpleNamespace(__version__=(2, 6))\n"
        "from fastdeploy.ops.gpu import sample\n"
        "assert sample(np.float32([[0, 9]]), top_k=1) == 1\n"
        "try: sample(type('Tensor', (), {'__module__': 'torch'})())\n"
        "except ImportError as error: raise ImportError(f'the call: {error}')"
    )
    assert "the call: fastdeploy-ops needs PyTorch 2.7 or later" in error


def test_the_interpreters_own_library_path_is_not_hidden():
    """A RUNPATH would hide it, and conda's libstdc++ with it."""
    for library in Path(build.__file__).parent.glob("*.so"):
        entries = subprocess.check_output(["readelf", "--dynamic", library], text=True)
        assert "(RPATH)" in entries and "(RUNPATH)" not in entries


def test_threads_that_cannot_start_name_their_setting():
    python(
        "import os, re, resource, numpy as np, pytest\n"
        "os.environ['FASTDEPLOY_NUM_THREADS'] = '1024'\n"
        "from fastdeploy.ops.gpu import sample\n"
        "logits = np.zeros((1024, 1 << 15), np.float32)\n"
        "used = int(re.search(r'VmSize:\\s*(\\d+)', open('/proc/self/status').read())[1]) << 10\n"
        "resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)\n"
        "with pytest.raises(RuntimeError, match='could start .* FASTDEPLOY_NUM_THREADS'):\n"
        "    sample(logits)"
    )
