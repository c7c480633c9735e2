"""Trained checkpoints from the hub, with transformers as the oracle. Each is loaded once."""

import copy
from dataclasses import replace

import numpy as np
import paddle
import pytest
import torch
import transformers

from fastdeploy import LLM, SamplingParams
from tests.models import oracle

CONTINUATIONS = {
    "openai-community/gpt2": " the capital of the French Republic, and",
    "HuggingFaceTB/SmolLM2-135M-Instruct": " Paris. Paris is the largest city in",
}
PROMPTS = [
    "The capital of France is",
    "red, green, blue, " * 4 + "red,",
    "def fibonacci(n):\n    ",
    "東京は日本の",
]


@pytest.fixture(scope="module", params=CONTINUATIONS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def real(name):
    return LLM(name, dtype="float32")


def test_greedy_tokens_and_logits_are_those_of_transformers(name, real):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    results = real.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=8))
    assert results[0].outputs.text == CONTINUATIONS[name]
    for result in results:
        prompt, new = result.prompt_token_ids, result.outputs.token_ids
        assert prompt == tokenizer.encode(result.prompt)
        assert result.outputs.text == tokenizer.decode(new, skip_special_tokens=True)
        ids = [prompt + new[:-1]]
        expected = oracle.logits(theirs, ids)
        assert expected[0, len(prompt) - 1 :].argmax(axis=1).tolist() == new
        logits = real.model(paddle.to_tensor(ids)).numpy()
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


def test_a_seed_gives_one_text_however_it_is_scheduled(real):
    llm = copy.copy(real)
    params = SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.05, max_tokens=10)
    seeded = [replace(params, seed=seed) for seed in range(len(PROMPTS))]
    batched = llm.generate(PROMPTS, seeded)
    assert llm.generate(PROMPTS[2], seeded[2]) == batched[2:3]
    llm.max_num_seqs = 1  # one slot, reused
    assert llm.generate(PROMPTS, seeded) == batched
    llm.max_num_seqs, llm.num_draft_tokens = 3, 3
    news = list(llm.stream(PROMPTS, seeded))
    assert {item.index: item.result for item in news} == dict(enumerate(batched))
    assert max(len(item.token_ids) for item in news) > 1  # a draft was accepted
