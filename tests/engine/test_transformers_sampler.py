"""`Sampler` inside transformers' `generate`, with `LLM` as the oracle."""

import numpy as np
import pytest
import torch
import transformers

from fastdeploy import SamplingParams
from fastdeploy.integrations.transformers import Sampler
from fastdeploy.ops.gpu import banned_next_ids
from tests.models import oracle

OPTIONS = dict(temperature=0.9, top_k=40, top_p=0.9, repetition_penalty=1.4, frequency_penalty=0.3)
PROMPTS = [[5, 6, 0, 7, 8], [9], [10, 11, 12]]
PADDED = torch.tensor([[0] * (5 - len(prompt)) + prompt for prompt in PROMPTS])
MASK = torch.arange(5) >= torch.tensor([[5 - len(prompt)] for prompt in PROMPTS])


def generate(sampler, ids, mask=None, **options):
    out = oracle.shared_model("llama").generate(
        ids,
        attention_mask=torch.ones_like(ids) if mask is None else mask.long(),
        do_sample=False,
        logits_processor=[sampler],
        max_new_tokens=20,
        eos_token_id=None,
        **options,
    )
    return out[:, ids.shape[1] :].tolist()


def ours(llm, prompts, seeds):
    params = [SamplingParams(**OPTIONS, seed=s, max_tokens=20, ignore_eos=True) for s in seeds]
    return [result.outputs.token_ids for result in llm.generate(prompts, params)]


def test_one_sampler_writes_the_llms_text_for_prompt_after_prompt(llm):
    sampler = Sampler(**OPTIONS, seed=3, min_p=None)
    for prompt in [*PROMPTS, PROMPTS[-1], [*PROMPTS[-1], 4]]:
        assert generate(sampler, torch.tensor([prompt])) == ours(llm, [prompt], [3])


@pytest.mark.parametrize("padding", [dict(pad_token_id=0), dict(attention_mask=MASK)])
def test_left_padding_changes_no_row(llm, padding):
    for seed, seeds in (3, [3] * 3), ([4, 5, 6], [4, 5, 6]):
        sampler = Sampler(**OPTIONS, **padding, seed=seed)
        assert generate(sampler, PADDED, MASK) == ours(llm, PROMPTS, seeds)


def test_without_a_seed_it_follows_pytorchs_generator():
    def run(seed):
        torch.manual_seed(seed)
        return generate(Sampler(), torch.tensor([[5], [5]]))

    assert run(0) == run(0) != run(1)
    assert run(0)[0] != run(0)[1]


def test_refusals():
    with pytest.raises(TypeError, match="'topk'"):
        Sampler(topk=5)
    with pytest.raises(TypeError, match="works out position"):
        Sampler(position=5)
    with pytest.raises(ValueError, match=r"shape \[3, 5\], but the prompts have \[1, 5\]"):
        generate(Sampler(attention_mask=MASK), PADDED[:1])
    with pytest.raises(RuntimeError, match="row 0: no token"):
        generate(Sampler(bitmask=torch.zeros(1, dtype=torch.int32)), PADDED[:1])


def test_banned_next_ids_bans_what_transformers_bans():
    rng = np.random.default_rng(0)
    for length in range(1, 30):
        ids, size = torch.tensor(rng.integers(4, size=(5, length))), int(rng.integers(1, 5))
        bad = [rng.integers(4, size=count).tolist() for count in (2, 2, 3, 4)]
        scores = transformers.NoRepeatNGramLogitsProcessor(size)(ids, torch.zeros(5, 4))
        scores = transformers.NoBadWordsLogitsProcessor(bad)(ids, scores)
        padded = torch.tensor([sequence + [-1] * (4 - len(sequence)) for sequence in bad])
        banned = banned_next_ids(ids, length, no_repeat_ngram_size=size, bad_sequences=padded)
        assert (banned[:, :, None] == torch.arange(4)).any(1).equal(scores.isinf())
