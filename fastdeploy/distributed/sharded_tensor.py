"""How a table is split over ranks, and the part of it that one rank holds."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle.base.framework import EagerParamBase

from .._binding import Tensor
from . import collectives
from .lookup_checks import read_integer
from .pieces import chunk
from .shares import Share
from .split_layer import SplitLayer

_PLACEMENT = re.compile(r"rank:(\d+)(?:/(cpu|(?:gpu|cuda):\d+))?")
# What a `ParamAttr` leaves on a parameter, but for its name, which must be unique.
_TRAINING_SETTINGS = "trainable", "optimize_attr", "regularizer", "need_clip", "do_model_average"


@dataclass(frozen=True)
class ChunkShardingSpec:
    """Cuts a table along `dim` into chunks of ceil(size / len(placements)), the last ones shorter.

    Args:
        dim: 0 splits the rows, and 1 the columns. Negative values count from the end.
        placements: Who gets each chunk, in order: a rank of the launch, as `2` or
            `"rank:2/gpu:2"`. A rank appears at most once.
    """

    dim: int
    placements: Sequence[int | str]

    def __post_init__(self) -> None:
        if not -2 <= read_integer("ChunkShardingSpec: dim", self.dim) < 2:
            raise ValueError(f"ChunkShardingSpec: dim must be -2 to 1, got {self.dim}")
        object.__setattr__(self, "placements", tuple(self.placements))
        ranks = [read_placement(placement).rank for placement in self.placements]
        if not ranks or len(set(ranks)) < len(ranks):
            raise ValueError(
                f"ChunkShardingSpec: placements must name one or more distinct ranks, got {ranks}"
            )


class Placement(NamedTuple):
    rank: int
    device: str | None


def read_placement(placement: int | str) -> Placement:
    if not isinstance(placement, str):
        placement = f"rank:{read_integer('ChunkShardingSpec: a placement', placement)}"
    if not (match := _PLACEMENT.fullmatch(placement)):
        raise ValueError(
            f'ChunkShardingSpec: a placement must be like 0 or "rank:0/gpu:0", got "{placement}"'
        )
    return Placement(int(match[1]), match[2] and match[2].replace("cuda", "gpu"))


class Layout(NamedTuple):
    """A spec applied to one table and one group. Ranks are counted within the group."""

    shape: tuple[int, int]
    dim: int
    owners: tuple[int, ...]  # of each chunk, in order

    def span(self, rank: int) -> range:
        """The rows or columns that a rank holds."""
        index = self.owners.index(rank) if rank in self.owners else len(self.owners)
        return chunk(self.shape[self.dim], len(self.owners), index)


class Shard(NamedTuple):
    tensor: Tensor
    offsets: tuple[int, int]  # of its first element in the whole table


class ShardedTensor(SplitLayer):
    """What `shard_parameter` leaves in place of a table.

    It is a layer whose one parameter, `local`, is this rank's chunk. So optimisers and
    `state_dict` find the chunk, and no op can mistake it for the whole.
    """

    def __init__(self, local: Tensor, table: Tensor, layout: Layout, group: collectives.Group):
        """`local` is the chunk's values. It trains as the parameter `table` did."""
        super().__init__()
        settings = {name: copy.copy(getattr(table, name)) for name in _TRAINING_SETTINGS}
        self.local = EagerParamBase.from_tensor(local, **settings)
        share = Share(layout.shape, layout.dim, (layout.span(collectives.rank(group)),))
        self.hold("local", share, collectives.size(group), group)
        self._layout = layout
        self._group = group

    @property
    def shape(self) -> list[int]:
        """The shape of the whole table."""
        return list(self._layout.shape)

    def local_shards(self) -> list[Shard]:
        """This rank's chunk, which may be empty, or nothing if no placement names the rank."""
        rank = collectives.rank(self._group)
        if rank not in self._layout.owners:
            return []
        start = self._layout.span(rank).start
        return [Shard(self.local, (0, start) if self._layout.dim else (start, 0))]

    def extra_repr(self) -> str:
        return f"shape={self.shape}, dim={self._layout.dim}, local={list(self.local.shape)}"
