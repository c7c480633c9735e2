import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fastdeploy import reference
from fastdeploy.ops.gpu import get_token_penalty_multi_scores as penalise
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i64, on_backends


def neutral(logits, **changes):
    """Arguments, in order, that leave `logits` as they are but for `changes`."""
    rows = len(logits)
    return {
        "pre_ids": np.full((rows, 2), -1),
        "prompt_ids": np.full((rows, 2), -1),
        "prompt_len": np.zeros(rows, np.int64),
        "logits": logits,
        "penalty_scores": np.ones(rows, logits.dtype),
        "frequency_scores": np.zeros(rows, logits.dtype),
        "presence_scores": np.zeros(rows, logits.dtype),
        "temperatures": np.ones(rows, np.float32),
        "bad_tokens": i64([[-1]]),
        "cur_len": np.zeros(rows, np.int64),
        "min_len": np.zeros(rows, np.int64),
        "eos_token_id": i64([-1]),
    } | changes


def random_arguments(rng, batch, vocab, history, dtype=np.float32):
    rows = batch + 1

    def ids(*shape):
        # Half fall on a few tokens, the row's two ends among them, so that the lists collide.
        favourites = [-1, 0, vocab - 1, vocab, *rng.integers(0, vocab, 3)]
        anywhere = rng.integers(-2, vocab + 2, shape)
        return np.where(rng.random(shape) < 0.5, rng.choice(favourites, shape), anywhere)

    return neutral(
        (4 * rng.standard_normal((batch, vocab))).astype(dtype),
        pre_ids=np.where(np.arange(history) % 200 < 100, ids(rows, history), -1),
        prompt_ids=ids(rows, history),
        prompt_len=rng.integers(-1, history + 1, (rows, 1)),
        penalty_scores=rng.uniform(0.5, 2, (rows, 1)).astype(dtype),
        frequency_scores=rng.uniform(-1, 1, (rows, 1)).astype(dtype),
        presence_scores=rng.uniform(-1, 1, (rows, 1)).astype(dtype),
        temperatures=f32(np.resize([0.7, 1, 0, 1.3], (rows, 1))),
        bad_tokens=ids(rows, 3),
        cur_len=np.resize([0, 5, 1, 9, -1], (rows, 1)),
        min_len=rng.integers(0, 10, (rows, 1)),
        eos_token_id=ids(4, 1),
    )


class PenaltyTest(OpTest):
    def penalised(self, logits, **changes):
        return self.check(penalise, *neutral(logits, **changes).values()).tolist()

    @on_backends()
    def test_worked_example(self):
        out = self.penalised(
            f32([[2, -1, 4, 1, 3]]),
            pre_ids=i64([[0, 0, -1]]),
            prompt_ids=i64([[1]]),
            prompt_len=i64([1]),
            penalty_scores=f32([2]),
            frequency_scores=f32([0.5]),
            presence_scores=f32([0.25]),
            temperatures=f32([0.5]),
            bad_tokens=i64([[4]]),
            cur_len=i64([1]),
            min_len=i64([3]),
            eos_token_id=i64([2]),
        )
        self.assertEqual(out, [[-0.5, -4, -2e10, 2, -1e10]])

    @on_backends()
    def test_returns_the_tensor_that_it_wrote(self):
        arguments = {name: self.put(value) for name, value in neutral(f32([[1, 2]])).items()}
        self.assertIs(penalise(**arguments), arguments["logits"])

    @on_backends()
    def test_random_batches(self):
        for vocab, dtype, layout in itertools.product([1, 5, 111, 4099], FLOATS, LAYOUTS):
            arguments = random_arguments(self.rng, 5, vocab, 40, dtype)
            self.check(penalise, *map(layout, arguments.values()))

    @on_backends()
    def test_wide_rows_and_long_histories(self):
        for vocab, history, dtype in zip(
            [50_257, 2**18 + 3, 81_920], [20_000, 999, 9], FLOATS, strict=True
        ):
            self.check(penalise, *random_arguments(self.rng, 2, vocab, history, dtype).values())

    @on_backends()
    def test_every_token_of_a_wide_row_keeps_its_own_mark(self):
        vocab = 90_001
        every = np.tile(np.arange(vocab), (2, 1))
        out = self.penalised(
            np.zeros((2, vocab), np.float32),
            pre_ids=np.hstack([every, every[:, ::3]]),
            frequency_scores=f32([1, 1]),
        )
        np.testing.assert_array_equal(out, np.where(every % 3, -1, -2))

    @on_backends()
    def test_more_rows_than_a_block_has_threads(self):
        self.check(penalise, *random_arguments(self.rng, 1030, 7, 3).values())

    @on_backends()
    def test_empty_tensors(self):
        self.check(penalise, *random_arguments(self.rng, 0, 7, 3).values())
        self.assertEqual(self.penalised(f32([[], []])), [[], []])
        nothing = dict.fromkeys(["pre_ids", "prompt_ids", "bad_tokens"], i64([[], []]))
        out = self.penalised(f32([[1], [2]]), eos_token_id=i64([]), min_len=i64([1, 1]), **nothing)
        self.assertEqual(out, [[1], [2]])

    @on_backends()
    def test_each_row_has_its_own_bad_tokens(self):
        out = self.penalised(f32([[3, 2, 1]] * 2), bad_tokens=i64([[0], [1]]))
        self.assertEqual(np.argmax(out, 1).tolist(), [1, 0])

    @on_backends()
    def test_one_list_of_bad_tokens_serves_all_rows(self):
        for shared in (i64([0, 1]), i64([[0, 1]])):
            out = self.penalised(f32([[3, 2, 1]] * 2), bad_tokens=shared)
            self.assertEqual(out, [[-1e10, -1e10, 1]] * 2)

    @on_backends()
    def test_ids_outside_the_vocabulary_are_padding(self):
        stray = i64([-1, 2, 3, 2**32, 2**32 + 1, -(2**63), 2**63 - 1, -2])
        out = self.penalised(
            f32([[4, 4]] * 2),
            pre_ids=i64([[*stray, 1], [*stray, -1]]),
            prompt_ids=i64([stray, stray]),
            prompt_len=i64([8, 8]),
            penalty_scores=f32([2, 2]),
            bad_tokens=stray,
            min_len=i64([1, 1]),
            eos_token_id=stray,
        )
        self.assertEqual(out, [[4, 2], [4, 4]])

    @on_backends()
    def test_temperature_zero_leaves_a_row_unscaled(self):
        out = self.penalised(f32([[0, 3]] * 2), temperatures=f32([0, 2]))
        self.assertEqual(out, [[0, 3], [0, 1.5]])

    @on_backends()
    def test_negative_cur_len_leaves_temperature_and_bans(self):
        out = self.penalised(
            f32([[4, 4, 4]]),
            pre_ids=i64([[0]]),
            presence_scores=f32([1]),
            temperatures=f32([2]),
            bad_tokens=i64([2]),
            cur_len=i64([-1]),
            eos_token_id=i64([1]),
        )
        self.assertEqual(out, [[2, 2, -1e10]])

    @on_backends()
    def test_float16_has_its_own_floors_and_takes_float32_penalties(self):
        out = self.penalised(
            np.float16([[1, 1, 1]]),
            pre_ids=i64([[1]]),
            penalty_scores=f32([2]),
            bad_tokens=i64([2]),
            min_len=i64([1]),
            eos_token_id=i64([0, 1]),
        )
        self.assertEqual(out, [[-1e4, -2e4, -np.inf]])

    @on_backends()
    def test_logits_that_are_not_finite_harm_no_others(self):
        for dtype in FLOATS:
            arguments = random_arguments(self.rng, 2, 99, 40, dtype)
            arguments["logits"][:, ::2] = np.resize([np.nan, np.inf, -np.inf], 50)
            self.check(penalise, *arguments.values(), tolerance={"rtol": 0})

    @on_backends("numpy")
    def test_every_16_bit_value_rounds_as_numpy_does(self):
        """The portable build converts by arithmetic of its own. Halving makes ties."""
        temperatures = f32([2, 0.7, 1.0001, 1e-3, 3e3])
        for dtype in FLOATS[1:]:
            logits = np.tile(np.arange(1 << 16, dtype=np.uint16).view(dtype), (5, 1))
            arguments = neutral(logits, temperatures=temperatures)
            with np.errstate(all="ignore"):
                self.check(penalise, *arguments.values(), tolerance={"rtol": 0})

    @on_backends()
    def test_prompt_longer_than_its_buffer(self):
        arguments = neutral(
            f32([[4, 4]] * 2),
            prompt_ids=i64([[0], [1]]),
            prompt_len=i64([2, 1]),
            penalty_scores=f32([2, 2]),
        )
        self.assert_refused(ValueError, "prompt_len is 2 in row 0", penalise, **arguments)
        if self.backend.is_gpu:
            with self.assert_reported("prompt_len"):
                self.assertEqual(self.call(penalise, **arguments).tolist(), [[2, 4], [4, 2]])

    @on_backends()
    def test_too_few_rows(self):
        arguments = random_arguments(self.rng, 3, 7, 3)
        for name in arguments.keys() - {"logits", "eos_token_id"}:
            short = arguments | {name: arguments[name][:2]}
            self.assert_refused(ValueError, rf"{name} must have shape \[3 or", penalise, **short)

    @on_backends()
    def test_other_generations_are_named(self):
        history, prompt, length, *scores, bad, cur, least, eos = neutral(f32([[1, 2]])).values()
        for arguments in [
            (history, *scores, bad, cur, least, eos),
            (history, prompt, length, *scores, bad, length, cur, least, eos),
        ]:
            message = r"We take the form get_token_penalty_multi_scores\(pre_ids, prompt_ids,"
            self.assert_refused(TypeError, message, penalise, *arguments)

    @on_backends("numpy")
    def test_threads_share_no_marks(self):
        def run(seed):
            arguments = random_arguments(np.random.default_rng(seed), 4, 70_000, 500)
            copy = arguments | {"logits": arguments["logits"].copy()}
            return penalise(**arguments), reference.get_token_penalty_multi_scores(**copy)

        with ThreadPoolExecutor(4) as pool:
            for actual, expected in pool.map(run, range(8)):
                self.assert_same(actual, expected)

    @on_backends("numpy")
    def test_offsets_past_32_bits(self):
        # Pages of zeros that nothing touches take no memory.
        logits = np.zeros((8193, 2**18), np.float16)
        bans = np.full((len(logits), 1), -1)
        bans[-1] = 77
        penalise(**neutral(logits, bad_tokens=bans))
        self.assertEqual((np.flatnonzero(logits[-1]).tolist(), logits[0].any()), ([77], False))

    @on_backends("emulator")
    def test_one_launch_moves_each_logit_once_at_most(self):
        logits, emulator = np.ones((1, 8000), np.float32), self.backend.emulator
        for temperature, stored in [(2, logits.nbytes), (1, 16)]:
            arguments = neutral(logits, temperatures=f32([temperature]), pre_ids=i64([[77]]))
            with emulator.counting() as counts, emulator.capturing():
                self.call(penalise, **arguments)
            self.assertEqual((counts["launches"], counts["syncs"]), (1, 0))
            self.assertEqual(counts["stored_bytes"], stored)
