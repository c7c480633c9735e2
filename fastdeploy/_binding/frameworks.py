"""The array libraries that reach the ops through the DLPack binding. PyTorch's is in torch_ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Framework(NamedTuple):
    array_type: type
    # None for NumPy, whose arrays the binding reads directly.
    to_capsule: Callable[[Any], object] | None
    # (shape, dtype name, an array on the wanted device)
    empty: Callable[[list[int], str, Any], Any]
    stream: Callable[[Any], int]
    random_seed: Callable[[], int]


NUM_SEEDS = 2**63 - 1


def _numpy() -> Framework:
    import numpy as np

    # A bfloat16 output has a bfloat16 input, so ml_dtypes has taught NumPy that name by then.
    return Framework(
        np.ndarray,
        None,
        lambda shape, dtype, like: np.empty(shape, dtype),
        lambda like: 0,
        lambda: int(np.random.randint(NUM_SEEDS, dtype=np.int64)),
    )


def _cupy() -> Framework:
    import cupy
    import numpy as np

    def empty(shape: list[int], dtype: str, like: Any) -> Any:
        with like.device:
            return cupy.empty(shape, dtype)

    def random_seed() -> int:
        # CuPy draws on the GPU, and a stream that is being captured cannot be waited for.
        generator = np.random if cupy.cuda.get_current_stream().is_capturing() else cupy.random
        return int(generator.randint(2**31 - 1))

    return Framework(
        cupy.ndarray,
        # The kernel goes on the current stream, so there is nothing to wait for: -1 says so.
        lambda array: array.__dlpack__(stream=-1),
        empty,
        lambda like: cupy.cuda.get_current_stream(like.device.id).ptr,
        random_seed,
    )


# By the package that defines the array type. A library is imported only once its array is seen.
FRAMEWORKS: dict[str, Callable[[], Framework]] = {"numpy": _numpy, "cupy": _cupy}
