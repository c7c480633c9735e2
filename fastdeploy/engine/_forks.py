"""What a forked child must not simply inherit: locks that threads hold, and the next seeds."""

from __future__ import annotations

import os
import weakref
import zlib
from typing import Protocol

from ..devices import Device


class _Forkable(Protocol):
    def note_fork(self) -> None: ...


_watchers = weakref.WeakSet[_Forkable]()
# For each CPU that a model uses: its generator's state at the fork, until the child has drawn.
_inherited: dict[Device, bytes | None] = {}
_at_fork: dict[Device, bytes | None] = {}
_lineage = [0]  # which child this is of each ancestor, and then how many it has had


def after_fork(watcher: _Forkable) -> None:
    """Has a child call `watcher.note_fork()` before anything else."""
    _watchers.add(watcher)


def watch_generator(device: Device) -> None:
    if not device.is_gpu:  # CUDA does not work in a child
        _inherited.setdefault(device, None)


def fresh_seed(device: Device) -> int:
    """From the framework's generator. Siblings start with one state, so each first leaves it in a
    way of its own, unless it has seeded the generator itself."""
    if state := _inherited.get(device):
        _inherited[device] = None
        if state == device.generator_state():
            device.reseed(zlib.crc32(repr((device.random_seed(), _lineage[:-1])).encode()))
    return device.random_seed()


def _before() -> None:
    _lineage[-1] += 1
    _at_fork.update({device: device.generator_state() for device in list(_inherited)})


def _in_child() -> None:
    _lineage.append(0)
    _inherited.update(_at_fork)
    for watcher in list(_watchers):
        watcher.note_fork()


os.register_at_fork(before=_before, after_in_child=_in_child)
