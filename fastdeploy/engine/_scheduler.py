"""Continuous batching: who runs in each step, and with how many tokens."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from .._checks import check_int
from ._blocks import BLOCK_SIZE, BlockManager, Key, Lease
from ._request import Request, Sequence

_MOST_DRAFT_TOKENS = 32
# Where no size is set, the cache starts at this one. It keeps as many tokens of finished requests.
_FIRST_CACHE_TOKENS = 4096
_FIRST_SLOTS = 8


@dataclass(frozen=True)
class Limits:
    """The options of `LLM` that shape an engine."""

    max_num_seqs: int
    max_num_batched_tokens: int
    num_draft_tokens: int
    num_cache_tokens: int | None
    enable_prefix_caching: bool

    def __post_init__(self) -> None:
        check_int("max_num_seqs", self.max_num_seqs, 1)
        check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_int("num_draft_tokens", self.num_draft_tokens, 0, _MOST_DRAFT_TOKENS)
        if self.num_cache_tokens is not None:
            check_int("num_cache_tokens", self.num_cache_tokens, BLOCK_SIZE, 2**31)

    @property
    def cache_tokens(self) -> int | None:
        """In whole blocks."""
        return self.num_cache_tokens and self.num_cache_tokens // BLOCK_SIZE * BLOCK_SIZE


@dataclass(slots=True)
class Chunk:
    """What one sequence feeds to a model in a step: its tokens [start, end), and then drafts."""

    sequence: Sequence
    start: int
    end: int
    most_drafts: int = 0
    drafts: list[int] = field(default_factory=list)

    def ids(self) -> list[int]:
        return [*self.sequence.tokens[self.start : self.end], *self.drafts]

    @property
    def num_draws(self) -> int:
        """A token is drawn after the sequence's last, and after each draft."""
        is_last = self.end == len(self.sequence.tokens) and self.sequence.request.max_tokens > 0
        return 1 + len(self.drafts) if is_last else 0


class Scheduler:
    """First come, first served. Its work in a step does not depend on how many wait.

    Args:
        can_share: Whether a prefix's blocks are all that the model needs to go on from it. If not,
            it also keeps a state for each running sequence, in a slot.
    """

    def __init__(self, limits: Limits, can_share: bool) -> None:
        self._limits, self._can_share = limits, can_share
        num_blocks = (limits.cache_tokens or _FIRST_CACHE_TOKENS) // BLOCK_SIZE
        self.blocks = BlockManager(num_blocks, can_grow=limits.cache_tokens is None)
        self.num_slots = min(limits.max_num_seqs, _FIRST_SLOTS)
        self.running: list[Sequence] = []  # the oldest first
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._weights: object = None
        self._era = 0

    def note_weights(self, state: object) -> None:
        """Takes `PackedModel.settle`'s result. What other weights computed is never found again."""
        if state != self._weights:
            self._weights, self._era = state, self._era + 1

    def add(self, sequence: Sequence) -> None:
        sequence.lease = Lease()
        self._waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._waiting:
            del self._waiting[sequence]
            return
        self.running.remove(sequence)
        is_wanted = self._shares_across_requests or not sequence.request.is_finished
        self.blocks.release(sequence.lease, sequence.tokens, self._can_share and is_wanted)

    def plan(self) -> list[Chunk]:
        """Each decode gets a token, and prompts share the rest of the budget in order."""
        self._find_room_for_decodes()
        room = self._limits.max_num_batched_tokens - sum(s.is_decoding for s in self.running)
        chunks, being_read = [], set[Key]()
        for place in itertools.count():
            if place == len(self.running) and not (room > 0 and self._admit(being_read)):
                break
            sequence = self.running[place]
            start = sequence.lease.num_computed
            if sequence.is_decoding:
                chunks.append(Chunk(sequence, start, start + 1, self._most_drafts(sequence)))
            elif room > 0:
                count = min(sequence.num_unread, room)
                chunks.append(Chunk(sequence, start, start + count))
                being_read.add(sequence.lease.next_key(sequence.tokens))
                room -= count
        return chunks

    def advance(self, sequence: Sequence, num_computed: int) -> None:
        sequence.lease.num_computed = num_computed
        if self._can_share:
            self.blocks.name_full_blocks(sequence.lease, sequence.tokens)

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
            newest = self.running[-1]
            self.remove(newest)
            self.add(newest)
            self._waiting.move_to_end(newest, last=False)

    def _admit(self, being_read: set[Key]) -> bool:
        if not self._waiting or len(self.running) == self._limits.max_num_seqs:
            return False
        sequence = next(iter(self._waiting))
        request, tokens = sequence.request, sequence.tokens
        # The last token is always read, for its logits. So are those that have yet to be scored.
        most = request.unscored.start if request.unscored else len(tokens) - 1
        lease = self.blocks.find(self._root_of(request), tokens, most)
        # If this step reads its next block for another sequence, it will find that in the next.
        can_find_more = self._can_share and lease.named_end + BLOCK_SIZE <= most
        should_wait = can_find_more and lease.next_key(tokens) in being_read
        should_wait |= sequence.number > 0 and bool(request.unscored)  # the first one scores
        if should_wait or not self.blocks.extend(lease, len(tokens) + self._most_drafts(sequence)):
            self.blocks.release(lease, tokens, keeps_contents=True)
            return False

        taken = {other.lease.slot for other in self.running}
        lease.slot = next(slot for slot in itertools.count() if slot not in taken)
        if lease.slot == self.num_slots and not self._can_share:
            self.num_slots = min(2 * self.num_slots, self._limits.max_num_seqs)
        sequence.lease = lease
        if request.num_cached_tokens is None:
            request.num_cached_tokens = lease.num_computed
        del self._waiting[sequence]
        self.running.append(sequence)
        return True

    def _most_drafts(self, sequence: Sequence) -> int:
        if not sequence.num_new:
            return 0
        return min(
            self._limits.num_draft_tokens, sequence.request.max_tokens - sequence.num_new - 1
        )

    @property
    def _shares_across_requests(self) -> bool:
        return self._limits.enable_prefix_caching and self._weights is not None

    def _root_of(self, request: Request) -> Hashable:
        """A request's own completions share its prompt even where requests share nothing."""
        return self._era, None if self._shares_across_requests else request.id
