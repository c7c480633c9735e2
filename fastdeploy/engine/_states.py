"""Copies of recurrent states, from which a later request can go on.

Attention can go on from any token whose keys it holds. A recurrent layer has only its latest state,
so a prefix of such a model is of use only if the state at its end was saved.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._cache import Cache


class SavedStates:
    """By the name of the prefix that led to each. The least recently used goes first."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._places: OrderedDict[Hashable, int] = OrderedDict()
        self._free = list(reversed(range(cache.num_saved)))  # used memory is the first to be reused

    def __contains__(self, name: Hashable) -> bool:
        return name in self._places

    def save(self, name: Hashable, slot: int) -> None:
        if name not in self._places:
            place = self._free.pop() if self._free else self._places.popitem(last=False)[1]
            self._cache.save_state(slot, place)
            self._places[name] = place
        self._places.move_to_end(name)

    def restore(self, name: Hashable, slot: int) -> None:
        self._cache.restore_state(slot, self._places[name])
        self._places.move_to_end(name)

    def forget(self, name: Hashable) -> None:
        if name in self._places:
            self._free.append(self._places.pop(name))
