"""FastDeploy's current order of calls for 50 steps, against a plain model of each request.

The language model is a table: the token just fed picks one of eight real rows of logits. The test
plays the scheduler, which admits requests and hands out blocks, between steps.
"""

import contextlib
import dataclasses
import types

import numpy as np
from scipy.special import softmax

from benchmarks.logits import real_rows
from fastdeploy import reference
from fastdeploy.ops import gpu as ops
from tests.parity import OpTest, f32, i32, i64, on_backends

TABLE = real_rows(600)
TOKENS = np.argsort(-TABLE)[:, 0]
END, SLOTS, WIDTH, BLOCK, DRAFTS = int(np.argsort(-TABLE[3])[2]), 3, 40, 4, 4
PENALTIES = 1.2, 0.1, 0.05, 0.9


@dataclasses.dataclass
class Request:
    prompt: list
    seed: int
    most: int
    least: int
    stop: list

    def draw(self, text, is_speculative):
        """As FastDeploy does it, a speculative step is greedy here, and has no penalties."""
        logits = TABLE[(self.prompt + text)[-1] % 8].copy()
        if len(text) < self.least:
            logits[END] = -1e10
        if is_speculative:
            return int(logits.argmax())
        repetition, frequency, presence, temperature = f32(PENALTIES)
        for token in set(self.prompt + text):
            logits[token] = (
                logits[token] * repetition if logits[token] < 0 else logits[token] / repetition
            )
            logits[token] -= (text.count(token) * frequency + presence) * (token in text)
        seed = i64([self.seed + 4 * len(text)])
        return reference.top_p_sampling(
            softmax(logits / temperature)[None], f32([0.8]), None, seed
        )[1].item()

    def text(self, is_speculative):
        text = []
        while text[-1:] != [END]:
            has_stopped = len(text) + 1 >= self.least and text[-2:] == self.stop
            is_last = has_stopped or len(text) + 1 >= self.most
            text.append(END if is_last else self.draw(text, is_speculative))
        return text


def make_requests(rng, is_speculative):
    requests = []
    for index in range(60):
        prompt = rng.choice(TOKENS, rng.integers(2, 12)).tolist()
        request = Request(prompt, 1000 * index, rng.integers(3, 20), 0, [-5, -5])
        if index % 3 == 1:
            request.stop = [*request.text(is_speculative)[3:5], -5, -5][:2]
        request.least = 3 * (index % 3 == 2)
        requests.append(request)
    return requests


def empty_state():
    def rows(*shape, dtype=np.int64, fill=0):
        return np.full((SLOTS, *shape), fill, dtype)

    names = ["prompt_lens", "step", "most", "least", "seeds", "next_tokens", "sampled"]
    state = {name: rows(1) for name in names}
    state |= {name: rows(1, dtype=np.int32) for name in ["this", "enc", "dec", "waiting", "counts"]}
    state |= dict(
        ids=rows(WIDTH, fill=-1), inputs=rows(WIDTH), drafts=rows(DRAFTS), out=rows(DRAFTS)
    )
    state |= dict(stopped=rows(1, dtype=bool, fill=True), blocked=rows(1, dtype=bool))
    state |= dict(stops=rows(1, 2), blocks=rows(WIDTH // BLOCK, dtype=np.int32, fill=-1))
    return types.SimpleNamespace(**state, busy=np.array([False]))


def admit(s, slot, request):
    size = len(request.prompt)
    s.ids[slot], s.blocks[slot] = -1, -1
    s.ids[slot, :size] = s.inputs[slot, :size] = request.prompt
    s.blocks[slot, : -(-size // BLOCK)] = 0
    s.this[slot] = s.enc[slot] = s.prompt_lens[slot] = size
    s.dec[slot] = s.step[slot] = s.stopped[slot] = 0
    s.most[slot], s.least[slot], s.stops[slot] = request.most, request.least, request.stop
    s.seeds[slot] = request.seed


class Loop(OpTest):
    def run_op(self, op, *args):
        """Runs an op on the back end, and copies what it wrote to the NumPy arguments."""
        placed = [self.put(value) for value in args]
        emulator = getattr(self.backend, "emulator", None)
        with emulator.capturing() if emulator else contextlib.nullcontext():  # a sync would raise
            result = self.get(op(*placed))
        for old, new in zip(args, placed, strict=True):
            if isinstance(old, np.ndarray):
                old[...] = self.get(new)
        return result

    def logits(self, s, ids, starts, *layout):
        hidden = self.run_op(ops.embedding_gather, ids % 8, TABLE)
        return self.run_op(
            ops.rebuild_padding, hidden, starts, s.this, s.dec, s.enc, *layout, None, False
        )

    def plain_step(self, s):
        run, ends, no_bans = self.run_op, i64([END]), (i64([[0]] * SLOTS), i64([0] * SLOTS))
        ids, _, starts, _ = run(
            ops.get_padding_offset, s.inputs, s.this, None, None, int(s.this.sum()) + 2
        )
        logits = self.logits(s, ids, starts, None, None)
        run(
            ops.set_value_by_flags_and_idx,
            s.ids,
            s.inputs,
            s.this,
            s.enc,
            s.dec,
            s.prompt_lens,
            s.step,
            s.stopped,
        )
        scores = [f32([value] * SLOTS) for value in PENALTIES]
        run(
            ops.get_token_penalty_multi_scores,
            s.ids,
            logits,
            *scores,
            *no_bans,
            s.prompt_lens,
            s.step,
            s.least,
            ends,
        )
        s.sampled[:] = run(
            ops.top_p_sampling, softmax(logits, 1), f32([0.8] * SLOTS), None, s.seeds
        )[1]
        ran = ~s.stopped
        s.step += ran
        s.seeds += 4 * ran
        s.stopped |= s.step >= s.most
        history = s.ids, s.prompt_lens, s.step, s.stops, i32([[2]] * SLOTS), s.least
        run(
            ops.set_stop_value_multi_ends,
            s.sampled,
            s.stopped,
            s.this,
            ends,
            s.next_tokens,
            *history,
            False,
        )
        paged = s.waiting, s.prompt_lens, s.sampled, s.inputs, s.blocks, s.next_tokens, s.blocked
        run(ops.update_inputs_v1, s.stopped, s.busy, s.this, s.enc, s.dec, *paged, BLOCK)
        return [
            [token] * int(is_new) for token, is_new in zip(s.sampled.flat, ran.flat, strict=True)
        ]

    def speculative_step(self, s):
        run, ends, no_bans = self.run_op, i64([END]), (i64([[0]] * SLOTS), i64([0] * SLOTS))
        packed = run(
            ops.speculate_pre_process, int(s.this.sum()), s.inputs, s.this, s.drafts, s.enc, s.dec
        )
        firsts, rows = packed[4], packed[6].item()
        layout = packed[5][:rows], firsts
        logits = self.logits(s, packed[0], packed[2], *layout)
        scores = *(f32([value] * SLOTS) for value in (1, 0, 0, 1)), *no_bans, s.step, s.least, ends
        run(
            ops.speculate_get_token_penalty_multi_scores,
            s.ids,
            s.prompt_lens,
            logits,
            *scores,
            s.this,
            *layout,
            0,
        )
        greedy, zeros = f32([0] * SLOTS), i32([0] * SLOTS)
        top_p, _, seeds = run(
            ops.build_sampling_params, greedy, i64(zeros), s.seeds, s.this, firsts, rows, 16
        )
        targets = run(ops.top_p_sampling, softmax(logits, 1), top_p, None, seeds)[1]
        state = s.stopped, s.enc, s.this, ends, s.blocked, firsts, zeros, s.most, s.step
        run(
            ops.verify_draft_tokens,
            s.out,
            s.counts,
            s.drafts,
            targets,
            None,
            None,
            None,
            greedy,
            *state,
            0,
            0,
            2,
            False,
            False,
        )
        history, stops = (
            (s.ids, s.prompt_lens, s.step),
            (s.stops, i32([[2]] * SLOTS), ends, s.least),
        )
        run(
            ops.speculate_set_stop_value_multi_seqs,
            s.out,
            s.counts,
            *history,
            s.stopped,
            s.this,
            *stops,
        )
        state = s.enc, s.dec, s.busy, s.drafts, s.out, s.counts, s.stopped, s.this, s.blocked
        run(ops.unified_update_model_status, *state, *history, ends, s.most)
        s.dec[s.stopped] = 0  # the scheduler's, as it frees the slot
        run(
            ops.ngram_match,
            *history,
            zeros + DRAFTS - 1,
            s.drafts,
            s.this,
            s.enc,
            s.dec,
            s.most,
            2,
            0,
        )
        return [s.out[slot, :count].tolist() for slot, count in enumerate(s.counts.flat)]

    def serve(self, step, is_speculative):
        """Returns the waits for a block, and the most tokens of one row in one step."""
        requests, s = iter(make_requests(self.rng, is_speculative)), empty_state()
        running, finished, waits, widest = {}, 0, 0, 0
        for number in range(50):
            for slot in np.flatnonzero(s.blocked & (self.rng.random((SLOTS, 1)) < 0.5)):
                s.blocks[slot, s.waiting[slot] // BLOCK], s.dec[slot], s.this[slot] = (
                    0,
                    s.waiting[slot],
                    1,
                )
                s.blocked[slot] = s.stopped[slot] = False
            if (slot := number % SLOTS) not in running:
                running[slot] = next(requests), []
                admit(s, slot, running[slot][0])
            for slot, tokens in enumerate(step(s)):
                widest = max(widest, len(tokens))
                request, text = running.get(slot, (None, []))
                text += tokens
                if request and s.stopped[slot] and not s.blocked[slot]:
                    self.assertEqual(running.pop(slot)[1], request.text(is_speculative))
                    finished += 1
            waits += s.blocked.sum()
            self.assertEqual(s.busy.item(), not s.stopped.all())
        self.assertGreater(finished, 8)
        return waits, widest

    @on_backends("numpy", "emulator-hopper", "paddle", "torch-gpu")
    def test_plain(self):
        self.assertGreater(self.serve(self.plain_step, False)[0], 10)

    @on_backends("numpy", "emulator-hopper", "paddle", "torch-gpu")
    def test_speculative(self):
        self.assertGreater(self.serve(self.speculative_step, True)[1], 2)
