"""A command that runs on several ranks: the first one reads and writes for all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Launch:
    def __init__(self, num_ranks: int) -> None:
        if num_ranks < 1:
            raise ValueError(f"--tensor-parallel-size must be at least 1, got {num_ranks}")
        self.is_split = num_ranks > 1
        from ..devices import ranks_of_launch

        self.ranks = ranks_of_launch(num_ranks)
        self.is_first = self.ranks.rank == 0

    def read(self, reader: Callable[[], T]) -> T:
        """What the first rank reads. The ranks share one standard input, and would race for it."""
        outcome: T | Exception | None = None
        if self.is_first:
            try:
                outcome = reader()
            except (OSError, ValueError) as error:
                outcome = error
        outcome = self.ranks.from_first(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[return-value]
