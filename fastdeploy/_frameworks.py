"""The array libraries that reach the ops through the DLPack binding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Framework(NamedTuple):
    array_type: type
    # None for NumPy, whose arrays the binding reads directly.
    to_capsule: Callable[[Any], object] | None
    # (shape, dtype name, an array on the wanted device)
    empty: Callable[[list[int], str, Any], Any]
    stream: Callable[[Any], int]
    random_seed: Callable[[], int]


_SEEDS = 2**63 - 1


def _numpy() -> Framework:
    # A bfloat16 output has a bfloat16 input, so ml_dtypes has taught NumPy that name by then.
    return Framework(
        np.ndarray,
        None,
        lambda shape, dtype, like: np.empty(shape, dtype),
        lambda like: 0,
        lambda: int(np.random.randint(_SEEDS, dtype=np.int64)),
    )


def _torch() -> Framework:
    import torch

    return Framework(
        torch.Tensor,
        torch.utils.dlpack.to_dlpack,
        lambda shape, dtype, like: like.new_empty(shape, dtype=getattr(torch, dtype)),
        lambda like: torch.cuda.current_stream(like.device).cuda_stream,
        lambda: torch.randint(_SEEDS, (), device="cpu").item(),
    )


def _cupy() -> Framework:
    import cupy

    def empty(shape: list[int], dtype: str, like: Any) -> Any:
        with like.device:
            return cupy.empty(shape, dtype)

    return Framework(
        cupy.ndarray,
        # The kernel goes on the current stream, so there is nothing to wait for: -1 says so.
        lambda array: array.__dlpack__(stream=-1),
        empty,
        lambda like: cupy.cuda.get_current_stream(like.device.id).ptr,
        lambda: int(cupy.random.randint(2**31 - 1)),
    )


# By the package that defines the array type. A library is imported only once its array is seen.
FRAMEWORKS: dict[str, Callable[[], Framework]] = {"numpy": _numpy, "torch": _torch, "cupy": _cupy}
