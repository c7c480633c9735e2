"""Who holds which blocks of the cache, and which blocks can be found again by their ids."""

from __future__ import annotations

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ._states import SavedStates

# Attention reads larger blocks faster. But prompts that part within a block each read all of it.
BLOCK_SIZE = 16

# A block's key: the name of all the tokens before it, and its own ids. Ids are compared, never
# only hashed, so a hit cannot be false.
Key: TypeAlias = tuple[Hashable, bytes]


class Root(NamedTuple):
    """The name of an empty prefix. Sequences share nothing unless they have the same."""

    era: int = 0  # of the weights
    circle: str | int | None = None  # a salt, or the id of a request that shares with no other
    form: int = 0  # LongRoPE reads a long sequence in another way than a short one


@dataclass(slots=True)
class Lease:
    """A running sequence's share of the cache."""

    root: Root = field(default_factory=Root)
    slot: int = -1
    blocks: array[int] = field(default_factory=lambda: array("i"))
    num_computed: int = 0  # the tokens whose keys and values the blocks hold
    draft_lag: int = 0  # the last of those that a draft model has yet to read
    num_named: int = 0  # the leading blocks that are full, and have been given keys
    prefix: Hashable = None  # the name of the tokens in them
    # For a model with recurrent states:
    saved_end: int = 0  # the last of those blocks' ends at which it found a state
    seen_end: int = 0  # how far an earlier sequence had the same blocks
    stops: set[int] = field(default_factory=set)  # the blocks' ends at which to save its state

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
        states: If the model has recurrent states, those that are saved.
    """

    def __init__(
        self,
        has_room: Callable[[int], bool],
        capacity: Callable[[], int],
        states: SavedStates | None,
    ) -> None:
        self._has_room, self._capacity, self._states = has_room, capacity, states
        self._holders: list[int] = []  # by block, for those that have ever been used
        self._freed: list[int] = []
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._entries: dict[Key, _Entry] = {}
        self._keys: dict[int, Key] = {}
        self._names = itertools.count()

    @property
    def num_held(self) -> int:
        return len(self._holders) - len(self._freed) - len(self._kept)

    def find(self, root: Root, tokens: array[int], most: int) -> Lease:
        """Leases the longest prefix, of at most `most` tokens, that the model can go on from.

        The caller must `begin` or `release` the lease before it looks for another.
        """
        lease, found = Lease(root, prefix=root), list[_Entry]()
        while len(found) < most // BLOCK_SIZE:
            if (entry := self._entries.get(lease.next_key(tokens))) is None:
                break
            found.append(entry)
            lease.num_named, lease.prefix = len(found), entry.name
            if self._can_resume(entry):
                lease.saved_end = lease.named_end
        lease.seen_end = lease.named_end
        for count in range(min(most - lease.named_end, BLOCK_SIZE - 1), 0, -1):
            if (entry := self._entries.get(lease.next_key(tokens, count))) and self._can_resume(
                entry
            ):
                found.append(entry)
                lease.num_computed = lease.named_end + count
                break
        else:
            del found[lease.saved_end // BLOCK_SIZE :]
            lease.num_named, lease.prefix = len(found), found[-1].name if found else root
            lease.num_computed = lease.named_end
        for entry in found:
            self._hold(lease, entry.block)
        return lease

    def begin(self, lease: Lease, slot: int) -> None:
        """Makes a slot ready to go on from what `find` found."""
        lease.slot = slot
        if lease.num_computed:
            last = lease.blocks[blocks_for(lease.num_computed) - 1]
            if self._states:
                self._states.restore(self._entries[self._keys[last]].name, slot)
            # A block that is not full is taken over and not shared, since its holder will fill it.
            if lease.num_computed > lease.named_end:
                self._forget(last)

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

    def save_state(self, lease: Lease, tokens: array[int]) -> None:
        """Between two of its blocks' ends, that is only for a lease about to be released."""
        if self._states and lease.num_computed:
            self._states.save(self._name_rest(lease, tokens), lease.slot)

    def release(self, lease: Lease, tokens: array[int], keeps_contents: bool) -> None:
        if keeps_contents:
            self._name_rest(lease, tokens)  # for a chat's next turn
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

    def _can_resume(self, entry: _Entry) -> bool:
        return not self._states or entry.name in self._states

    def _name_rest(self, lease: Lease, tokens: array[int]) -> Hashable:
        """Names a last block that is not full. Returns the name of all that the lease holds."""
        count = lease.num_computed - lease.draft_lag - lease.named_end
        return self._name_next(lease, lease.next_key(tokens, count)) if count > 0 else lease.prefix

    def _name_next(self, lease: Lease, key: Key) -> int:
        twin = self._entries.get(key)
        if twin and self._holders[twin.block]:
            return twin.name
        if twin:  # it would age while the blocks after it are in use, so this one takes its name
            del self._kept[twin.block], self._keys[twin.block]
            self._freed.append(twin.block)
        entry = _Entry(lease.blocks[lease.num_named], twin.name if twin else next(self._names))
        self._entries[key], self._keys[entry.block] = entry, key
        return entry.name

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
            entry = self._entries.pop(self._keys.pop(block))
            if self._states:
                self._states.forget(entry.name)
