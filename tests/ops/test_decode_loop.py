"""A small engine makes FastDeploy's sequence of calls, each checked against its reference."""

import collections
import dataclasses

import numpy as np

from fastdeploy import reference
from fastdeploy.ops import gpu as ops
from tests.parity import OnCpu, OpTest, f32, i32, i64, on_backends

SLOTS, BATCH, WIDTH, VOCAB, STEPS = 8, 6, 12, 24, 50
END_IDS = i64([2, 9])


@dataclasses.dataclass
class Request:
    prompt: list
    min_len: int
    max_len: int
    bad_token: int
    stop_sequence: list
    text: list = dataclasses.field(default_factory=list)


def column(dtype, fill=0):
    return np.full((SLOTS, 1), fill, dtype)


class Engine:
    """FastDeploy's buffers, sized for more slots than the batch uses. `run` calls an op by name."""

    def __init__(self, run, rng):
        self.run, self.rng = run, rng
        # The model: a token's logits are its row of this table. Ids 0 to 5 are the common ones.
        self.table = f32(rng.standard_normal((VOCAB, VOCAB)) + 2 * (np.arange(VOCAB) < 6))
        self.requests = [None] * BATCH
        self.this_time = column(np.int32)[:BATCH]
        self.encoder, self.decoder = column(np.int32), column(np.int32)
        self.input_ids, self.prompt_ids, self.pre_ids = np.full((3, SLOTS, WIDTH), -1)
        self.prompt_len, self.step_idx, self.min_len, self.max_len = np.zeros((4, SLOTS, 1), "i8")
        self.next_tokens, self.bad_tokens, self.top_k = np.zeros((3, SLOTS, 1), "i8")
        self.stop_seqs, self.stop_seqs_len = np.full((SLOTS, 2, 3), -1), np.zeros((SLOTS, 2), "i4")
        self.stop_flags, self.not_need_stop = column(bool, True), np.array([False])
        self.scores = np.ones((4, SLOTS, 1), np.float32)
        self.top_p, self.min_p = column(np.float32, 1), column(np.float32)

    def admit(self, row):
        draw = self.rng.integers
        request = self.requests[row] = Request(
            prompt=draw(0, VOCAB, draw(1, WIDTH + 1)).tolist(),
            min_len=draw(0, 4),
            max_len=draw(4, WIDTH),
            bad_token=draw(3, 6),
            stop_sequence=draw(0, 6, draw(1, 3)).tolist(),
        )
        length = len(request.prompt)
        self.input_ids[row, :length] = self.prompt_ids[row, :length] = request.prompt
        self.this_time[row] = self.encoder[row] = self.prompt_len[row] = length
        self.pre_ids[row], self.step_idx[row], self.stop_flags[row] = -1, 0, False
        self.min_len[row], self.max_len[row] = request.min_len, request.max_len
        self.bad_tokens[row] = request.bad_token
        self.stop_seqs_len[row, 1] = len(request.stop_sequence)
        self.stop_seqs[row, 1, : len(request.stop_sequence)] = request.stop_sequence
        self.scores[:, row, 0] = self.rng.uniform([1, 0, 0, 0.5], [1.5, 0.3, 0.3, 1.5])
        self.top_p[row], self.min_p[row] = self.rng.choice([0, 0.8, 1]), self.rng.choice([0, 0.1])
        self.top_k[row] = self.rng.choice([0, 3, 10])

    def forward(self):
        padding, count = i32(np.cumsum(WIDTH - self.this_time)), i64([self.this_time.sum()])
        ids, _, starts, _ = self.run(
            "get_padding_offset", self.input_ids, padding, count, self.this_time
        )
        hidden = self.run("embedding_gather", ids, self.table)
        lengths = self.this_time, self.decoder, self.encoder
        return self.run("rebuild_padding", hidden, starts, *lengths, None, max_input_length=WIDTH)

    def draw(self, logits, seed):
        lengths, progress = (self.this_time, self.encoder, self.decoder), self.step_idx
        self.run(
            "set_value_by_flags_and_idx",
            *(self.pre_ids, self.input_ids, *lengths, progress, self.stop_flags),
        )
        logits = self.run(
            "get_token_penalty_multi_scores",
            *(self.pre_ids, self.prompt_ids, self.prompt_len, logits, *self.scores),
            *(self.bad_tokens, progress, self.min_len, END_IDS),
        )
        weights = np.exp(logits - logits.max(1, keepdims=True))
        probs = self.run("min_p_sampling", weights / weights.sum(1, keepdims=True), self.min_p)
        if seed % 2:  # FastDeploy's two orders: both cuts at once, or top-k first
            return self.run("rejection_top_p_sampling", probs, self.top_p, self.top_k, seed)
        probs = self.run("top_k_renorm_probs", probs, self.top_k, tolerance={"rtol": 1e-6})
        return self.run("rejection_top_p_sampling", probs, self.top_p, None, seed)

    def advance(self, tokens):
        self.step_idx += ~self.stop_flags
        self.stop_flags |= self.step_idx >= self.max_len
        self.run(
            "set_stop_value_multi_ends",
            *(tokens, self.stop_flags, self.this_time, END_IDS, self.next_tokens, self.pre_ids),
            *(self.step_idx, self.stop_seqs, self.stop_seqs_len, False),
        )
        self.run(
            "update_inputs",
            *(self.stop_flags, OnCpu(self.not_need_stop), self.this_time, self.encoder),
            *(self.decoder, self.input_ids, i64([SLOTS]), self.next_tokens, column(bool)),
        )

    def step(self, seed):
        """Returns the requests that ended."""
        tokens = self.draw(self.forward(), seed)
        self.advance(tokens)
        ended = []
        for row, request in enumerate(self.requests):
            if request:
                request.text.append(tokens[row].item())
                if self.stop_flags[row]:
                    ended.append(request)
                    self.requests[row] = None
        return ended


class DecodeLoopTest(OpTest):
    def run_checked(self, name, *args, tolerance=None, **kwargs):
        """Checks the op on copies, then lets its reference move the engine's own buffers on."""
        self.check(getattr(ops, name), *args, tolerance=tolerance, **kwargs)
        args = [arg.array if isinstance(arg, OnCpu) else arg for arg in args]
        return getattr(reference, name)(*args, **kwargs)

    def reason_for_ending(self, request):
        """Asserts the rules on a whole text, which hold only if the ops fit together."""
        *body, last = request.text
        self.assertEqual(last, END_IDS[0])
        self.assertFalse({request.bad_token, *END_IDS} & {*body})
        self.assertLessEqual(len(request.text), request.max_len)
        size = len(request.stop_sequence)
        ends = [
            i for i in range(size, len(body) + 1) if body[i - size : i] == request.stop_sequence
        ]
        if ends:
            self.assertEqual(ends, [len(body)])
            return "stop sequence"
        self.assertGreaterEqual(len(body), request.min_len)
        return "length" if len(request.text) == request.max_len else "end token"

    @on_backends()
    def test_fifty_steps_of_a_mixed_batch(self):
        engine, seen = Engine(self.run_checked, self.rng), collections.Counter()
        for step in range(STEPS):
            for row in range(BATCH):
                if step < STEPS - WIDTH and not engine.requests[row] and self.rng.random() < 0.5:
                    engine.admit(row)
            kinds = engine.encoder[:BATCH] > 0, engine.decoder[:BATCH] > 0, engine.this_time == 0
            seen["prefill, decode and idle at once"] += all(kind.any() for kind in kinds)
            seen["empty step"] += not any(engine.requests)
            seen.update(map(self.reason_for_ending, engine.step(seed=step)))
            self.assertEqual(engine.not_need_stop.item(), any(engine.requests))
        self.assertEqual(len(+seen), 5, seen)
