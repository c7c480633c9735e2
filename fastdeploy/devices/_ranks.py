"""The ranks that one model is split over. This is the case of a single process."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from .._binding import Tensor
from ..ops.gpu import sample

T = TypeVar("T")


class Alone(AbstractContextManager["Alone"]):
    """`distributed.agreement.Agreement`, with nobody to agree with."""

    def require_same(self, **settings: object) -> None:
        pass

    def share(self, *values: int) -> None:
        self.shared = [values]

    def __exit__(self, *error: object) -> None:
        pass


@dataclass(frozen=True)
class Ranks:
    size: int = 1
    rank: int = 0

    def share_of(self, count: int, unit: int = 1, start: int = 0) -> range:
        """This rank's even part of `count` items, each `unit` wide, that begin at `start`.

        Where ranks outnumber the items, several hold the same one.
        """
        first = count * self.rank // self.size
        end = max(count * (self.rank + 1) // self.size, first + 1)
        return range(start + first * unit, start + end * unit)

    def least(self, number: int) -> int:
        with self.agreement("reserving memory") as agreement:
            agreement.share(number)
        return min(agreement.shared)[0]

    def from_first(self, value: T) -> T:
        """The first rank's `value`, which must be one that can be pickled."""
        return value

    def agreement(self, name: str) -> AbstractContextManager[Any]:
        """A block of local work, after which either every rank goes on or every rank raises."""
        return Alone()

    def sum(self, tensor: Tensor) -> Tensor:
        """On the CPU, a row's sum is the same bits whatever rows come with it."""
        return tensor

    def join_columns(self, tensor: Tensor, count: int) -> Tensor:
        """[R, count], from each rank's `share_of(count)` columns."""
        return tensor

    def sample(self, logits: Tensor, vocab_size: int, options: dict[str, Tensor]) -> Tensor:
        """The op `sample`, on each rank's `share_of(vocab_size)` columns."""
        return sample(logits, **options)
