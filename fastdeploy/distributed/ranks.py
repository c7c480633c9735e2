"""The ranks that one model is split over."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import paddle

from .._binding import Tensor
from . import collectives
from .agreement import Agreement


@dataclass(frozen=True)
class Ranks:
    """Every rank of the launch, or by default this process alone."""

    size: int = 1
    rank: int = 0

    @classmethod
    def of_launch(cls, size: int) -> Ranks:
        if size == 1:
            return cls()
        _check_launch(size)
        if not paddle.distributed.is_initialized():
            paddle.distributed.init_parallel_env()
        return cls(size, collectives.rank())

    def share_of(self, count: int, unit: int = 1, start: int = 0) -> range:
        """This rank's even part of `count` items, each `unit` wide, that begin at `start`.

        Where ranks outnumber the items, several hold the same one.
        """
        first = count * self.rank // self.size
        end = max(count * (self.rank + 1) // self.size, first + 1)
        return range(start + first * unit, start + end * unit)

    def agreement(self, name: str) -> Agreement:
        return Agreement(name, alone=self.size == 1)

    def sum(self, tensor: Tensor) -> Tensor:
        """On the CPU, a row's sum is the same bits whatever rows come with it."""
        return collectives.sum_in_order(tensor) if self.size > 1 else tensor

    def join_columns(self, tensor: Tensor, count: int) -> Tensor:
        """[R, count], from each rank's `share_of(count)` columns."""
        if self.size == 1:
            return tensor
        widths = [len(Ranks(self.size, rank).share_of(count)) for rank in range(self.size)]
        return collectives.all_gather_rows(tensor.t(), widths).t().contiguous()


@contextlib.contextmanager
def first_agreement(name: str, size: int) -> Iterator[Agreement]:
    """An `Agreement` around the building of a model, whose `size` ranks need not have met yet.

    They meet as late as they can, since they wait 15 minutes for that, but then only 30 seconds.
    """
    if size > 1:
        _check_launch(size)
    with Agreement(name, alone=size == 1) as agreement:
        try:
            yield agreement
        except Exception:
            Ranks.of_launch(size)  # to tell the others
            raise


def _check_launch(size: int) -> None:
    if (launched := paddle.distributed.get_world_size()) != size:
        raise ValueError(
            f"a model on {size} ranks needs as many processes, but there are {launched}. "
            f"Run: python -m paddle.distributed.launch --nproc_per_node={size} SCRIPT"
        )
