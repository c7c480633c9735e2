"""Who holds which blocks of the cache, and which blocks can be found again by their ids."""

from __future__ import annotations

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# Attention reads larger blocks faster. But prompts that part within a block each read all of it.
BLOCK_SIZE = 16

# A block's key: the name of all the tokens before it, and its own ids. Ids are compared, never
# only hashed, so a hit cannot be false.
Key: TypeAlias = tuple[Hashable, bytes]


@dataclass(slots=True)
class Lease:
    """A running sequence's share of the cache."""

    slot: int = -1
    blocks: array[int] = field(default_factory=lambda: array("i"))
    num_computed: int = 0  # the tokens whose keys and values the blocks hold
    draft_lag: int = 0  # the last of those that a draft model has yet to read
    num_named: int = 0  # the leading blocks that are full, and have been given keys
    prefix: Hashable = None  # the name of the tokens in them

    @property
    def named_end(self) -> int:
        return self.num_named * BLOCK_SIZE

    def next_key(self, tokens: array[int], count: int = BLOCK_SIZE) -> Key:
        return self.prefix, tokens[self.named_end : self.named_end + count].tobytes()


class _Entry(NamedTuple):
    block: int
    name: int  # of the prefix that ends with this block; never used twice


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class BlockManager:
    """Hands out blocks in this order: freed ones, new ones, and then the least recently used of
    those that are kept only for their contents. So memory is touched only as it is needed.

    Args:
        has_room: Whether the cache has this many blocks, after growing if it can.
        capacity: How many it has now.
    """

    def __init__(self, has_room: Callable[[int], bool], capacity: Callable[[], int]) -> None:
        self._has_room, self._capacity = has_room, capacity
        self._holders: list[int] = []  # by block, for those that have ever been used
        self._freed: list[int] = []
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._entries: dict[Key, _Entry] = {}
        self._keys: dict[int, Key] = {}
        self._names = itertools.count()

    @property
    def num_held(self) -> int:
        return len(self._holders) - len(self._freed) - len(self._kept)

    def find(self, root: Hashable, tokens: array[int], most: int) -> Lease:
        """Leases the blocks that hold the longest known prefix of at most `most` tokens.

        Prefixes are shared only between sequences of one `root`.
        """
        lease = Lease(prefix=root)
        while lease.num_named < most // BLOCK_SIZE:
            if (entry := self._entries.get(lease.next_key(tokens))) is None:
                break
            self._hold(lease, entry.block)
            lease.num_named, lease.prefix = lease.num_named + 1, entry.name
        lease.num_computed = lease.named_end
        # A block that is not full is taken over and not shared, since its new holder will fill it.
        for count in range(min(most - lease.named_end, BLOCK_SIZE - 1), 0, -1):
            if entry := self._entries.get(lease.next_key(tokens, count)):
                self._hold(lease, entry.block)
                self._forget(entry.block)
                lease.num_computed += count
                break
        return lease

    def extend(self, lease: Lease, num_tokens: int) -> bool:
        """Adds blocks until the lease has room for `num_tokens`, or adds none and returns False."""
        count = blocks_for(num_tokens) - len(lease.blocks)
        if count > 0:
            if not self._has_room(self.num_held + count):
                return False
            lease.blocks.extend(self._take() for _ in range(count))
        return True

    def name_full_blocks(self, lease: Lease, tokens: array[int]) -> None:
        while lease.num_named < (lease.num_computed - lease.draft_lag) // BLOCK_SIZE:
            name = self._name_next(lease, lease.next_key(tokens))
            lease.num_named, lease.prefix = lease.num_named + 1, name

    def release(self, lease: Lease, tokens: array[int], keeps_contents: bool) -> None:
        if keeps_contents and (count := lease.num_computed - lease.draft_lag - lease.named_end) > 0:
            self._name_next(lease, lease.next_key(tokens, count))  # for a chat's next turn
        # The last go first, since a block is of no use without those before it.
        for block in reversed(lease.blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if keeps_contents and block in self._keys:
                self._kept[block] = None
            else:
                self._forget(block)
                self._freed.append(block)

    def _name_next(self, lease: Lease, key: Key) -> int:
        if key not in self._entries:
            block = lease.blocks[lease.num_named]
            self._entries[key], self._keys[block] = _Entry(block, next(self._names)), key
        return self._entries[key].name

    def _hold(self, lease: Lease, block: int) -> None:
        self._holders[block] += 1
        self._kept.pop(block, None)
        lease.blocks.append(block)

    def _take(self) -> int:
        if self._freed:
            block = self._freed.pop()
        elif len(self._holders) < self._capacity():
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._kept.popitem(last=False)
            self._forget(block)
        self._holders[block] = 1
        return block

    def _forget(self, block: int) -> None:
        if block in self._keys:
            del self._entries[self._keys.pop(block)]
