"""Print how the package was built, and which kernels will run."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
from collections.abc import Sequence
from pathlib import Path

from ._terminal import Parser, standard_output


def run(argv: Sequence[str]) -> None:
    Parser("python -m fastdeploy info", description=__doc__).parse_args(argv)
    from .._binding import build, dlpack

    cuda = f"built with CUDA {build.CUDA} for {build.CUDA_ARCHS}"
    facts = {
        "fastdeploy-ops": next(
            (found.version for found in importlib.metadata.distributions(name="fastdeploy-ops")),
            "run from its source folder",
        ),
        "Python": platform.python_version(),
        "Kernels in": Path(build.__file__).parent,
        "Compiler": build.COMPILER,
        "CPU kernels": f"{dlpack.active_isa()} (this CPU has {', '.join(dlpack.supported_isas())})",
        "CPU threads": dlpack.num_threads(),
        "CUDA kernels": cuda if build.CUDA else "not built; install again with nvcc on PATH",
        "Built for Paddle": build.PADDLE or "no",
        "Paddle here": _paddle(bool(build.CUDA)),
        "Ops": len(dlpack.op_names()),
    }
    for name, value in facts.items():
        print(f"{name + ':':18}{value}", file=standard_output())


def _paddle(has_cuda_kernels: bool) -> str:
    if importlib.util.find_spec("paddle") is None:
        return "not installed; the ops take NumPy, PyTorch and CuPy arrays"
    try:
        from .._binding import paddle_import  # noqa: F401
        from .._binding.paddle_ops import installed_paddle
    except ImportError as error:
        return f"unusable: {error}"
    import paddle

    gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    kernels = "CPU and CUDA" if gpus and has_cuda_kernels else "CPU"
    return f"{installed_paddle()}, {gpus or 'no'} GPU{'s' * (gpus > 1)}: the {kernels} kernels run"
