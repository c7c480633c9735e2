"""Continuous batching: who runs in each step, and with how many tokens."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ._blocks import BLOCK_SIZE, BlockManager, Lease, Root, blocks_for
from ._cache import Cache
from ._limits import Limits
from ._request import Sequence
from ._states import SavedStates

# An owner that has left this many steps' news unread gives way to any other.
_MOST_UNREAD_STEPS = 2
# A chat's next turn may lack this one's last tokens, which open the reply: some templates drop the
# `<think>` there. So a recurrent state is saved at least this far before a prompt's end.
_GENERATION_PROMPT = 16
# To save one costs a step, which must be able to spare a later request this many tokens.
_WORTH_A_STOP = 64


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
    depend on how many wait."""

    def __init__(self, limits: Limits, cache: Cache) -> None:
        self._limits, self._cache = limits, cache
        states = SavedStates(cache) if cache.num_saved else None
        self.blocks = BlockManager(cache.has_blocks, lambda: cache.num_blocks, states)
        # A sequence that grows past one of these lengths is read again, with other angles.
        self._turning_points = sorted(filter(None, (m.spec.short_context for m in cache.models)))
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
        # After an error its state may be ahead of its lease.
        if not sequence.error and (self._shares_across_requests or not sequence.finish_reason):
            self.blocks.save_state(sequence.lease, sequence.tokens)
        is_wanted = self._shares_across_requests or not sequence.request.is_finished
        self.blocks.release(sequence.lease, sequence.tokens, is_wanted)

    def plan(self) -> list[Chunk]:
        """Each decode gets a token, and prompts share the rest of the budget."""
        self.too_large = []
        if self._turning_points:
            self._restart_outgrown()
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
        lease = sequence.lease
        lease.num_computed = num_computed
        self.blocks.name_full_blocks(lease, sequence.tokens)
        if num_computed in lease.stops:
            self.blocks.save_state(lease, sequence.tokens)

    def _shares(self) -> dict[Sequence, int]:
        """How many tokens each prompt reads. The oldest has half of the room, so that it always
        ends. The rest goes to those with the least left, so that a short one starts soon."""
        shares = {sequence: 0 for sequence in self.running if not sequence.is_decoding}
        if shares:
            room = self._limits.max_num_batched_tokens - (len(self.running) - len(shares))
            oldest = next(iter(shares))
            shares[oldest] = min(_readable(oldest), -(-room // 2))
            room -= shares[oldest]
            for sequence in sorted(shares, key=lambda each: each.num_unread - shares[each]):
                more = min(_readable(sequence) - shares[sequence], room)
                shares[sequence] += more
                room -= more
        return shares

    def _restart_outgrown(self) -> None:
        for sequence in self.running[::-1]:
            if self._form_of(sequence) != sequence.lease.root.form:
                self._put_first(sequence)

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
        lease = self.blocks.find(self._root_of(sequence), tokens, most)
        lead = self._lead_for(sequence, lease, most)
        if lead or not self.blocks.extend(lease, length):
            self.blocks.release(lease, tokens, keeps_contents=True)
            if not lead or len(self._following) == self._num_places:
                return False
            self.remove(sequence)
            self._following[sequence] = leader, end = lead
            if self._cache.num_saved and not end % BLOCK_SIZE:
                leader.lease.stops.add(end)
            return True

        taken = {other.lease.slot for other in self.running}
        self.blocks.begin(lease, next(slot for slot in itertools.count() if slot not in taken))
        sequence.lease = lease
        if self._cache.num_saved and (self._shares_across_requests or request.params.n > 1):
            lease.stops = _stops_for(sequence)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = lease.num_computed
        self.remove(sequence)
        self.running.append(sequence)
        return True

    def _lead_for(self, sequence: Sequence, found: Lease, most: int) -> tuple[Sequence, int] | None:
        """A running sequence that is about to do a part of this one's work, and where that ends."""
        for other in self.running:
            if other.request is sequence.request and other.request.unscored:  # one scores for all
                return other, sequence.prompt_len
            start = max(found.named_end, other.lease.named_end)
            block = slice(start, start + BLOCK_SIZE)
            if other.lease.root != found.root or sequence.tokens[block] != other.tokens[block]:
                continue
            if (end := _whole_blocks(_common_length(sequence, other, most))) > start:
                return other, end
        return None

    def _most_drafts(self, sequence: Sequence) -> int:
        if not self._limits.num_draft_tokens or not sequence.num_new:
            return 0
        length, left = len(sequence.tokens), sequence.request.max_tokens - sequence.num_new
        to_turns = (point - length for point in self._turning_points if point >= length)
        return min(self._limits.num_draft_tokens, left - 1, *to_turns)

    def _form_of(self, sequence: Sequence) -> int:
        return bisect_left(self._turning_points, len(sequence.tokens))

    def _root_of(self, sequence: Sequence) -> Root:
        """A request's own completions share its prompt even where requests share nothing."""
        request = sequence.request
        circle = request.params.cache_salt if self._shares_across_requests else request.id
        return Root(self._era, circle, self._form_of(sequence))


def _stops_for(sequence: Sequence) -> set[int]:
    """Where a later request may want its state: where it parts from an earlier one, such as after a
    system prompt, and before the end of its prompt."""
    lease, stops = sequence.lease, set[int]()
    for end in sorted([lease.seen_end, _whole_blocks(sequence.prompt_len - _GENERATION_PROMPT)]):
        if end > lease.num_computed and end - max(stops, default=lease.saved_end) >= _WORTH_A_STOP:
            stops.add(end)
    return stops


def _readable(sequence: Sequence) -> int:
    """The tokens up to its next stop, or its end."""
    start = sequence.lease.num_computed
    return (
        min([len(sequence.tokens), *(end for end in sequence.lease.stops if end > start)]) - start
    )


def _whole_blocks(num_tokens: int) -> int:
    return num_tokens - num_tokens % BLOCK_SIZE


def _common_length(first: Sequence, second: Sequence, most: int) -> int:
    length = min(most, len(first.tokens), len(second.tokens))
    differences = np.flatnonzero(np.not_equal(first.tokens[:length], second.tokens[:length]))
    return int(differences[0]) if len(differences) else length
