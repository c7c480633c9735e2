"""Continuous batching: who runs in each step, and with how many tokens."""

from __future__ import annotations

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ._blocks import BLOCK_SIZE, BlockManager, Lease, blocks_for
from ._cache import Cache
from ._limits import Limits
from ._request import Request, Sequence

# An owner that has left this many steps' news unread gives way to any other.
_MOST_UNREAD_STEPS = 2


@dataclass(slots=True)
class Chunk:
    """What one sequence feeds to a model in a step: its tokens [start, end), and then drafts."""

    sequence: Sequence
    start: int
    end: int
    most_drafts: int = 0
    drafts: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return self.end - self.start + len(self.drafts)

    def ids(self) -> list[int]:
        return [*self.sequence.tokens[self.start : self.end], *self.drafts]

    @property
    def num_draws(self) -> int:
        """A token is drawn after the sequence's last, and after each draft."""
        is_last = self.end == len(self.sequence.tokens) and self.sequence.request.max_tokens > 0
        return 1 + len(self.drafts) if is_last else 0


class Scheduler:
    """First come, first served, but owners share the places evenly. Its work in a step does not
    depend on how many wait.

    Args:
        can_share: Whether a prefix's blocks are all that the model needs to go on from it. If not,
            it also keeps a state for each running sequence, in a slot.
    """

    def __init__(self, limits: Limits, cache: Cache, can_share: bool) -> None:
        self._limits, self._cache, self._can_share = limits, cache, can_share
        self.blocks = BlockManager(cache.has_blocks, lambda: cache.num_blocks)
        self.running: list[Sequence] = []  # the oldest first
        self.too_large: list[Sequence] = []  # waiting ones that memory could not hold even alone
        self._waiting: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        # Those that stand aside until another has read this many tokens, which they have in common.
        self._following: dict[Sequence, tuple[Sequence, int]] = {}
        self._num_places = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        self._era, self._shares_across_requests = 0, False

    def note_new_weights(self, are_fixed: bool) -> None:
        """What other weights computed is never found again."""
        self._era += 1
        self._shares_across_requests = self._limits.enable_prefix_caching and are_fixed

    def add(self, sequence: Sequence) -> None:
        sequence.lease = Lease()
        self._waiting.setdefault(sequence.request.owner, OrderedDict())[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if self._following.pop(sequence, None):
            return
        queue = self._waiting.get(owner := sequence.request.owner)
        if queue and sequence in queue:
            del queue[sequence]
            if not queue:
                del self._waiting[owner]
            return
        self.running.remove(sequence)
        is_wanted = self._shares_across_requests or not sequence.request.is_finished
        self.blocks.release(sequence.lease, sequence.tokens, self._can_share and is_wanted)

    def plan(self) -> list[Chunk]:
        """Each decode gets a token, and prompts share the rest of the budget."""
        self.too_large = []
        self._find_room_for_decodes()
        for follower, (leader, end) in reversed([*self._following.items()]):
            if leader not in self.running or leader.lease.num_computed >= end:
                self._put_first(follower)
        if self._waiting and self.running:
            self._even_out()
        while self._waiting and len(self.running) < self._num_places and self._admit():
            pass
        chunks, shares = [], self._shares()
        for sequence in self.running:
            start = sequence.lease.num_computed
            if sequence not in shares:
                chunks.append(Chunk(sequence, start, start + 1, self._most_drafts(sequence)))
            elif shares[sequence]:
                chunks.append(Chunk(sequence, start, start + shares[sequence]))
        return chunks

    def advance(self, sequence: Sequence, num_computed: int) -> None:
        sequence.lease.num_computed = num_computed
        if self._can_share:
            self.blocks.name_full_blocks(sequence.lease, sequence.tokens)

    def _shares(self) -> dict[Sequence, int]:
        """How many tokens each prompt reads. The oldest has half of the room, so that it always
        ends. The rest goes to those with the least left, so that a short one starts soon."""
        shares = {sequence: 0 for sequence in self.running if not sequence.is_decoding}
        if shares:
            room = self._limits.max_num_batched_tokens - (len(self.running) - len(shares))
            oldest = next(iter(shares))
            shares[oldest] = min(oldest.num_unread, -(-room // 2))
            room -= shares[oldest]
            for sequence in sorted(shares, key=lambda each: each.num_unread - shares[each]):
                more = min(sequence.num_unread - shares[sequence], room)
                shares[sequence] += more
                room -= more
        return shares

    def _find_room_for_decodes(self) -> None:
        """When the cache is full, the newest sequence gives up its blocks and waits."""
        place = 0
        while place < len(self.running):
            sequence = self.running[place]
            if self.blocks.extend(
                sequence.lease, len(sequence.tokens) + self._most_drafts(sequence)
            ):
                place += 1
                continue
            self._put_first(self.running[-1])

    def _even_out(self) -> None:
        """If the next in line has no room, an owner with two places more than its gives up one."""
        loads, first = self._loads(), self._next_in_line()
        needed = self.blocks.num_held + blocks_for(len(first.tokens))
        if len(self.running) == self._num_places or not self._cache.has_blocks(needed):
            busiest = max(reversed(self.running), key=lambda each: self._load_of(each, loads))
            if self._load_of(busiest, loads) - self._load_of(first, loads) >= 2:
                self._put_first(busiest)

    def _put_first(self, sequence: Sequence) -> None:
        """Takes it from wherever it is to the head of the line."""
        self.remove(sequence)
        self.add(sequence)
        self._waiting.move_to_end(sequence.request.owner, last=False)
        self._waiting[sequence.request.owner].move_to_end(sequence, last=False)

    def _loads(self) -> Counter[Hashable]:
        return Counter(sequence.request.owner for sequence in self.running)

    def _load_of(self, sequence: Sequence, loads: Counter[Hashable]) -> float:
        request = sequence.request
        is_away = len(request.news) > _MOST_UNREAD_STEPS * self._limits.max_num_seqs
        return math.inf if is_away else loads[request.owner]

    def _next_in_line(self) -> Sequence:
        """The first of the earliest owner that has the fewest running."""
        loads, firsts = self._loads(), []
        for queue in self._waiting.values():
            firsts.append(next(iter(queue)))
            if not self._load_of(firsts[-1], loads):
                break
        return min(firsts, key=lambda each: self._load_of(each, loads))

    def _admit(self) -> bool:
        """Starts the next in line, or has it follow another. Returns whether the line moved."""
        if not self._cache.has_slots(len(self.running) + 1):
            return False
        sequence = self._next_in_line()
        request, tokens = sequence.request, sequence.tokens
        length = len(tokens) + self._most_drafts(sequence)
        if not self._cache.has_blocks(blocks_for(length)):
            self.too_large.append(sequence)
            return False
        # The last token is always read, for its logits. So are those that have yet to be scored.
        most = request.unscored.start if request.unscored else len(tokens) - 1
        lease = self.blocks.find(self._root_of(request), tokens, most)
        lead = self._lead_for(sequence, lease, most)
        if lead or not self.blocks.extend(lease, length):
            self.blocks.release(lease, tokens, keeps_contents=True)
            if not lead or len(self._following) == self._num_places:
                return False
            self.remove(sequence)
            self._following[sequence] = lead
            return True

        taken = {other.lease.slot for other in self.running}
        lease.slot = next(slot for slot in itertools.count() if slot not in taken)
        sequence.lease = lease
        if request.num_cached_tokens is None:
            request.num_cached_tokens = lease.num_computed
        self.remove(sequence)
        self.running.append(sequence)
        return True

    def _lead_for(self, sequence: Sequence, found: Lease, most: int) -> tuple[Sequence, int] | None:
        """A running sequence that is about to do a part of this one's work, and where that ends."""
        request, key = sequence.request, found.next_key(sequence.tokens)
        can_find_more = self._can_share and found.named_end + BLOCK_SIZE <= most
        for other in self.running:
            if other.request is request and request.unscored:  # one scores for all
                return other, sequence.prompt_len
            if can_find_more and other.lease.next_key(other.tokens) == key:
                common = _common_length(sequence, other, most)
                return other, common - common % BLOCK_SIZE
        return None

    def _most_drafts(self, sequence: Sequence) -> int:
        if not sequence.num_new:
            return 0
        return min(
            self._limits.num_draft_tokens, sequence.request.max_tokens - sequence.num_new - 1
        )

    def _root_of(self, request: Request) -> Hashable:
        """A request's own completions share its prompt even where requests share nothing."""
        return self._era, request.params.cache_salt if self._shares_across_requests else request.id


def _common_length(first: Sequence, second: Sequence, most: int) -> int:
    length = min(most, len(first.tokens), len(second.tokens))
    differences = np.flatnonzero(np.not_equal(first.tokens[:length], second.tokens[:length]))
    return int(differences[0]) if len(differences) else length
