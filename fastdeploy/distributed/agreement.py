"""One small round in which the ranks learn whether all of them can go on."""

from __future__ import annotations

import hashlib
import json
import zlib
from types import TracebackType
from typing import Any

import numpy as np
import paddle

from .._binding import Tensor
from .._binding.paddle_device import wrap
from . import collectives

# Errors that keep their kind on the other ranks. Any other arrives as a RuntimeError.
_KINDS = {kind.__name__: kind for kind in (TypeError, ValueError)}
_MOST_SHARED = 2


class Agreement:
    """A block of local work, after which either every rank goes on or every rank raises.

    The block must run no collective. Leaving it costs one all-gather of 32 bytes a rank.

        with Agreement("embedding", group) as agreement:
            check(ids)                                 # an error here is raised on every rank
            agreement.require_same(max_norm=max_norm)  # as is a value that differs
            agreement.share(len(ids))
        counts = [count for count, in agreement.shared]
    """

    def __init__(self, name: str, group: collectives.Group = None) -> None:
        collectives.rank(group)  # an outsider can tell no one, so it raises alone
        self._is_alone = collectives.size(group) == 1
        if not (self._is_alone or paddle.in_dynamic_mode()):
            raise RuntimeError(
                f"{name} waits for other ranks, so it cannot be part of a traced program. "
                "Call it outside the traced function, or pass full_graph=False to to_static"
            )
        self._name = name
        self._group = group
        self._settings = {"the call": name}
        self._values: tuple[int, ...] = ()
        self.shared: list[tuple[int, ...]] = []

    def require_same(self, **settings: object) -> None:
        """Names values whose `repr` must be the same on every rank."""
        self._settings |= {name: repr(value) for name, value in settings.items()}

    def share(self, *values: int) -> None:
        """Gives up to two integers, which every rank then finds in `shared[this rank]`."""
        assert len(values) <= _MOST_SHARED
        self._values = values

    def __enter__(self) -> Agreement:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._is_alone:
            self.shared = [self._values]
            return
        if error is not None and not isinstance(error, Exception):
            return  # the process is ending, which the others will notice

        report = json.dumps({"settings": self._settings, "error": _report(error)}).encode()
        digest = int.from_bytes(hashlib.blake2b(report, digest_size=7).digest(), "little")
        header = np.zeros(2 + _MOST_SHARED, np.int64)
        header[: 2 + len(self._values)] = digest, len(report), *self._values
        headers = collectives.all_gather(self._tensor(header), self._group).numpy()

        # Equal reports mean that no rank failed, or that all are raising the same error.
        if (headers[:, 0] != digest).any():
            reports = self._gather_reports(report, headers[:, 1].tolist())
            if error is None:
                raise self._first_fault(reports)
        self.shared = [tuple(row[2 : 2 + len(self._values)]) for row in headers.tolist()]

    def _tensor(self, array: np.ndarray[Any, Any]) -> Any:
        return wrap(array.copy())._copy_to(collectives.place(self._group), True)

    def _gather_reports(self, report: bytes, lengths: list[int]) -> list[dict[str, Any]]:
        padded = np.frombuffer(report.ljust(max(lengths)), np.uint8)
        rows = collectives.all_gather(self._tensor(padded), self._group).numpy()
        return [json.loads(row.tobytes()) for row in rows]

    def _first_fault(self, reports: list[dict[str, Any]]) -> Exception:
        for rank, report in enumerate(reports):
            if report["error"]:
                kind, message = report["error"]
                return _KINDS.get(kind, RuntimeError)(f"{message} (on rank {rank})")
        first, *rest = (report["settings"] for report in reports)
        rank, other = next((r, other) for r, other in enumerate(rest, 1) if other != first)
        name = next(name for name in first | other if first.get(name) != other.get(name))
        return ValueError(
            f"{self._name}: {name} must be the same on every rank, but is {first.get(name)} on "
            f"rank 0 and {other.get(name)} on rank {rank}"
        )


def describe(tensor: Tensor | None) -> str | None:
    """Stands for a tensor or an array in `require_same`. On a GPU this waits for it."""
    if tensor is None:
        return None
    array = tensor.numpy() if isinstance(tensor, paddle.Tensor) else tensor
    checksum = zlib.crc32((array.astype(np.int64) if array.dtype.kind == "i" else array).tobytes())
    return f"shape {list(array.shape)} with checksum {checksum:08x}"


def _report(error: BaseException | None) -> tuple[str, str] | None:
    if error is None:
        return None
    kind = type(error).__name__
    return kind, str(error) if kind in _KINDS else f"{kind}: {error}"
