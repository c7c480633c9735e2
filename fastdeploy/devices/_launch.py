"""Several ranks, started by Paddle's launcher and joined by its collectives."""

from __future__ import annotations

from .._binding import paddle_import as _paddle_import  # noqa: F401

# isort: split
import contextlib
import pickle
from collections.abc import Iterator

import numpy as np
import paddle

from .. import distributed
from .._binding import Tensor
from .._binding.paddle_device import wrap
from ..distributed import collectives
from ..distributed.agreement import Agreement
from ._ranks import Ranks, T


class Launch(Ranks):
    def agreement(self, name: str) -> Agreement:
        return Agreement(name)

    def from_first(self, value: T) -> T:
        """Paddle's `broadcast_object_list` leaks memory at each call."""
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        with self.agreement("passing a value on") as agreement:
            agreement.share(len(data))
        tensor = wrap(np.resize(data, agreement.shared[0]))._copy_to(collectives.place(), True)
        return pickle.loads(collectives.broadcast(tensor, 0).numpy().tobytes())

    def sum(self, tensor: Tensor) -> Tensor:
        return collectives.sum_in_order(tensor)

    def join_columns(self, tensor: Tensor, count: int) -> Tensor:
        widths = [len(Ranks(self.size, rank).share_of(count)) for rank in range(self.size)]
        return collectives.all_gather_rows(tensor.t(), widths).t().contiguous()

    def sample(self, logits: Tensor, vocab_size: int, options: dict[str, Tensor]) -> Tensor:
        start = self.share_of(vocab_size).start
        return distributed.sample(logits, vocab_start=start, vocab_size=vocab_size, **options)


def meet(size: int) -> Launch:
    _check_launch(size)
    if not paddle.distributed.is_initialized():
        paddle.distributed.init_parallel_env()
    return Launch(size, collectives.rank())


@contextlib.contextmanager
def first_agreement(name: str, size: int) -> Iterator[Agreement]:
    """Ranks meet as late as they can: they wait 15 minutes for that, but then only 30 seconds."""
    _check_launch(size)
    with Agreement(name) as agreement:
        try:
            yield agreement
        except Exception:
            meet(size)  # to tell the others
            raise


def _check_launch(size: int) -> None:
    if (launched := paddle.distributed.get_world_size()) != size:
        raise ValueError(
            f"a tensor-parallel size of {size} needs as many processes, but there are {launched}. "
            f"Run: python -m paddle.distributed.launch --nproc_per_node={size} python ..."
        )
