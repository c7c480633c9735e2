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

        self.is_first = ranks_of_launch(num_ranks).rank == 0

    def read(self, reader: Callable[[], T]) -> T:
        """What the first rank reads. The ranks share one standard input, and would race for it."""
        if not self.is_split:
            return reader()
        import paddle

        outcome: list[T | Exception | None] = [None]
        if self.is_first:
            try:
                outcome = [reader()]
            except (OSError, ValueError) as error:
                outcome = [error]
        paddle.distributed.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]  # type: ignore[return-value]
