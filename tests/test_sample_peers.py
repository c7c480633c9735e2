"""`sample` beside transformers and llguidance.

These stay out of tests/ops, which also runs on machines with neither library and no network.
"""

import json
import unittest

import llguidance.hf
import llguidance.numpy
import numpy as np
import torch
import transformers as hf

from benchmarks.logits import real_rows
from fastdeploy.ops.gpu import sample
from tests.ops.test_sample_distribution import draws


class Peers(unittest.TestCase):
    def test_the_support_is_that_of_transformers(self):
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
        tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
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
