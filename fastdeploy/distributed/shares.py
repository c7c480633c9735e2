"""Which part of which whole a parameter is, and the record that says so in a state dict."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray

from .._binding import Tensor
from . import collectives

RECORD = "@part"  # after a parameter's key, it gives the key of its record
_VERSION = 2
# The same on every rank, so that a program that keeps the entries whose shapes fit keeps a record.
_RECORD_BYTES = 256


@dataclass(frozen=True)
class Share:
    """Some runs along one axis of a tensor of `shape`, end to end, and then `padding` zeros."""

    shape: tuple[int, ...]
    axis: int
    spans: tuple[range, ...]
    padding: int = 0

    @classmethod
    def whole(cls, shape: tuple[int, ...], axis: int) -> Share:
        return cls(shape, axis, (range(shape[axis]),))

    @property
    def length(self) -> int:
        return sum(map(len, self.spans))

    @property
    def is_whole(self) -> bool:
        return self.length == self.shape[self.axis]

    @property
    def held_shape(self) -> tuple[int, ...]:
        return *self.shape[: self.axis], self.length + self.padding, *self.shape[self.axis + 1 :]

    def indices(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(span.start, span.stop) for span in self.spans])

    def __str__(self) -> str:
        runs = ", ".join(f"{span.start}:{span.stop}" for span in self.spans if span)
        held = f"{'columns' if self.axis else 'rows'} {runs}" if runs else "nothing"
        return f"{'all' if self.is_whole else held} of {list(self.shape)}"

    def record(self) -> NDArray[np.uint8]:
        """It is text, since `Layer.to` casts buffers, and every dtype holds ASCII's values."""
        spans = [[span.start, span.stop] for span in self.spans]
        fields = {"version": _VERSION, **vars(self), "spans": spans}
        return np.array(list(json.dumps(fields).ljust(_RECORD_BYTES).encode()), np.uint8)

    @classmethod
    def from_record(cls, key: str, record: Any) -> Share:
        try:
            codes = paddle.to_tensor(as_array(record), place="cpu").astype("float32").numpy()
            fields = json.loads(codes.astype(np.uint8).tobytes())
            if (version := fields["version"]) == _VERSION:
                spans = tuple(range(start, stop) for start, stop in fields["spans"])
                return cls(tuple(fields["shape"]), fields["axis"], spans, fields["padding"])
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{key} should say which part of a weight the state dict holds, but was changed. "
                f"When you compute with a state dict, pass on the entries that end in {RECORD} "
                "as they are"
            ) from error
        raise ValueError(
            f"{key} has format version {version}, but this release reads up to {_VERSION}. "
            "Upgrade fastdeploy-ops"
        )


class Holding(NamedTuple):
    """What a split parameter knows of itself. Paddle copies it, so it has only the group's id."""

    share: Share
    ranks: int
    group_id: int | None

    @property
    def group(self) -> collectives.Group:
        return None if self.group_id is None else dist.get_group(self.group_id)


def holding_of(parameter: Tensor) -> Holding | None:
    return getattr(parameter, "_holding", None)


def is_split(parameter: Tensor) -> bool:
    """Whether other ranks hold the rest of it."""
    return (holding := holding_of(parameter)) is not None and holding.ranks > 1


def as_array(value: Any) -> NDArray[Any]:
    """As everywhere in Paddle, uint16 stands for bfloat16."""
    return value.numpy() if isinstance(value, paddle.Tensor) else np.asarray(value)
