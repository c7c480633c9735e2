"""`sample` beside independent oracles: statistics, transformers and llguidance."""

import json
import unittest

import numpy as np
from scipy.stats import chisquare

from benchmarks.logits import real_rows
from fastdeploy import reference
from fastdeploy.ops.gpu import sample


def draws(row, count, **options):
    options = {
        name: np.broadcast_to(value, (count, value.shape[1])) if np.ndim(value) else value
        for name, value in options.items()
    }
    return sample(np.broadcast_to(row, (count, len(row))), seed=11, **options)


class Frequencies(unittest.TestCase):
    def assert_follows(self, ids, probabilities):
        counts = np.bincount(ids, minlength=len(probabilities))
        self.assertEqual(counts[probabilities == 0].sum(), 0, "a token left the support")
        expected = probabilities * len(ids)
        # Rare tokens share one bin, together with the rarest of the others.
        own_bin = expected > expected[expected >= 10].min()
        if own_bin.any():
            binned = [np.append(x[own_bin], x[~own_bin].sum()) for x in (counts, expected)]
            self.assertGreater(chisquare(*binned).pvalue, 1e-4)

    def test_real_rows(self):
        for row in real_rows():
            for options in [dict(top_k=50, top_p=0.9), dict(top_p=0.9), dict(min_p=0.01), {}]:
                exact = reference.sampling_distribution(row[None], temperature=0.8, **options)
                self.assert_follows(draws(row, 5000, temperature=0.8, **options), exact[0])

    def test_ids_of_one_tile_are_independent(self):
        """A tile's clocks share a draw, which would show first in a row of a tile or two."""
        row = np.linspace(0, 6, 100, dtype=np.float32)
        self.assert_follows(draws(row, 400000), reference.sampling_distribution(row[None])[0])

    def test_positions_are_independent(self):
        rows = np.zeros((100000, 10), np.float32)
        ids = sample(rows, seed=np.full(len(rows), 3), position=np.arange(len(rows)))
        self.assert_follows(ids[::2] * 10 + ids[1::2], np.full(100, 0.01))


class Peers(unittest.TestCase):
    def test_the_support_is_that_of_transformers(self):
        import torch
        import transformers as hf

        for row in real_rows()[2:7]:
            history = np.argsort(-row)[None, :60:3].copy()
            for top_k, top_p, min_p in [(50, 0.9, 0.0), (0, 0.5, 0.0), (200, 0.95, 0.02)]:
                processors = hf.LogitsProcessorList([
                    hf.RepetitionPenaltyLogitsProcessor(1.02),
                    hf.TemperatureLogitsWarper(0.8),
                    hf.TopKLogitsWarper(top_k or len(row)),
                    hf.TopPLogitsWarper(top_p),
                    hf.MinPLogitsWarper(min_p),
                ])  # fmt: skip
                scores = processors(torch.tensor(history), torch.tensor(row[None]).double())[0]
                count = int(12 / scores.softmax(0)[scores.isfinite()].min())
                options = dict(top_k=top_k, top_p=top_p, min_p=min_p, prompt_ids=history)
                ids = draws(row, count, temperature=0.8, repetition_penalty=1.02, **options)
                self.assertEqual(
                    set(ids.tolist()), set(scores.isfinite().nonzero().ravel().tolist())
                )

    def test_a_grammar_of_llguidance_is_obeyed(self):
        import llguidance.hf
        import llguidance.numpy
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        schema = {
            "type": "object",
            "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 999}},
            "required": ["n"],
            "additionalProperties": False,
        }
        grammar = llguidance.LLMatcher.grammar_from_json_schema(
            schema, {"whitespace_flexible": False}
        )
        vocabulary = llguidance.hf.from_tokenizer(tokenizer)
        for seed, row in enumerate(real_rows()):
            matcher, text = llguidance.LLMatcher(vocabulary, grammar), []
            mask = llguidance.numpy.allocate_token_bitmask(1, len(row))
            while not matcher.is_stopped():
                llguidance.numpy.fill_next_token_bitmask(matcher, mask)
                text.append(sample(row[None], bitmask=mask, seed=seed, position=len(text)).item())
                self.assertTrue(matcher.consume_token(text[-1]), matcher.get_error())
            self.assertIn(json.loads(tokenizer.decode(text))["n"], range(1000))
