"""Where a model runs: a framework's device, and the ranks of a launch. It loads no framework."""

from __future__ import annotations

import contextlib
import importlib
import re
from typing import Any

from .._checks import check_choice, check_int
from ._device import Device, dtype_of
from ._pages import on_huge_pages
from ._ranks import Alone, Ranks

__all__ = [
    "FRAMEWORKS",
    "Device",
    "Ranks",
    "dtype_of",
    "find_device",
    "first_agreement",
    "on_huge_pages",
    "ranks_of_launch",
]

FRAMEWORKS = "paddle", "torch", "numpy"


def find_device(framework: str, name: str | Device | None = None) -> Device:
    """`name` is "cpu", or "cuda" or "gpu" with or without a number. None is the current one."""
    check_choice("framework", framework, FRAMEWORKS)
    if isinstance(name, Device):
        return name
    if name is not None and not re.fullmatch(r"cpu|(cuda|gpu)(:\d+)?", str(name)):
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1', got {name!r}")
    try:
        module = importlib.import_module(f".{framework}", __name__)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"the framework {framework!r} needs the package {error.name}, which is not installed. "
            "On the CPU, the framework 'numpy' needs none"
        ) from error
    return module.find(name and str(name).replace("cuda", "gpu"))


def ranks_of_launch(size: int) -> Ranks:
    """Every rank of a launch of `size`, which meet at the first call. 1 is this process alone."""
    return Ranks() if size == 1 else _with_paddle().meet(size)


def first_agreement(name: str, size: int) -> contextlib.AbstractContextManager[Any]:
    """`Ranks.agreement` around the building of a model, whose ranks need not have met yet."""
    check_int("tensor_parallel_size", size, 1)
    return Alone() if size == 1 else _with_paddle().first_agreement(name, size)


def _with_paddle() -> Any:
    return importlib.import_module("._launch", __name__)  # it needs Paddle
