"""`Sampler` inside transformers' `generate`, with `LLM` as the oracle."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from fastdeploy import SamplingParams
from fastdeploy.integrations import _transformers_hooks
from fastdeploy.integrations import transformers as integration
from fastdeploy.integrations.transformers import Sampler
from fastdeploy.ops.gpu import banned_next_ids
from tests.models import oracle

OPTIONS = dict(temperature=0.9, top_k=40, top_p=0.9, repetition_penalty=1.4, frequency_penalty=0.3)
PROMPTS = [[5, 6, 0, 7, 8], [9], [10, 11, 12]]
PADDED = torch.tensor([[0] * (5 - len(prompt)) + prompt for prompt in PROMPTS])
MASK = torch.arange(5) >= torch.tensor([[5 - len(prompt)] for prompt in PROMPTS])


def generate(sampler, ids, mask=None, model=None, **options):
    out = (model or oracle.shared_model("llama")).generate(
        ids,
        attention_mask=torch.ones_like(ids) if mask is None else mask.long(),
        max_new_tokens=20,
        eos_token_id=None,
        **dict(do_sample=False, logits_processor=[sampler]) | options,
    )
    return out[:, ids.shape[1] :].tolist()


def ours(llm, prompts, seeds):
    params = [SamplingParams(**OPTIONS, seed=s, max_tokens=20, ignore_eos=True) for s in seeds]
    return [result.outputs.token_ids for result in llm.generate(prompts, params)]


def test_one_sampler_writes_the_llms_text_for_prompt_after_prompt(llm):
    sampler = Sampler(**OPTIONS, seed=3, min_p=None)
    for prompt in [*PROMPTS, PROMPTS[-1], [*PROMPTS[-1], 4]]:
        assert generate(sampler, torch.tensor([prompt])) == ours(llm, [prompt], [3])


@pytest.mark.parametrize("padding", [{}, dict(pad_token_id=9), dict(attention_mask=MASK)])
def test_left_padding_changes_no_row(llm, padding):
    for seed, seeds in (3, [3] * 3), ([4, 5, 6], [4, 5, 6]):
        sampler = Sampler(**OPTIONS, **padding, seed=seed)
        assert generate(sampler, PADDED, MASK) == ours(llm, PROMPTS, seeds)


def test_its_own_result_is_a_new_prompt(llm):
    sampler = Sampler(**OPTIONS, seed=3)
    prompt = PROMPTS[0] + generate(sampler, torch.tensor(PROMPTS[:1]))[0]
    assert generate(sampler, torch.tensor([prompt])) == ours(llm, [prompt], [3])


def test_the_checkpoints_settings_only_fill_what_is_unset(llm):
    model = copy.deepcopy(oracle.shared_model("llama"))
    expected = ours(llm, PROMPTS, [3] * 3)
    model.generation_config.update(do_sample=True, repetition_penalty=3.0, top_k=2)
    for do_sample in False, True:
        sampler = Sampler(**OPTIONS, seed=3)
        assert generate(sampler, PADDED, MASK, model, do_sample=do_sample) == expected
    settings = dict(OPTIONS)
    sampler = Sampler(frequency_penalty=settings.pop("frequency_penalty"), seed=3)
    model.generation_config.update(**settings)
    assert generate(sampler, PADDED, MASK, model) == expected


def test_the_default_top_k_of_transformers_is_no_setting(llm):
    params = SamplingParams(temperature=5.0, seed=3, max_tokens=20, ignore_eos=True)
    expected = llm.generate(PROMPTS[:1], params)[0].outputs.token_ids
    assert generate(Sampler(temperature=5.0, seed=3), torch.tensor(PROMPTS[:1])) == [expected]


@pytest.mark.parametrize("option", ["prompt_lookup_num_tokens", "assistant_model"])
def test_guessing_ahead_changes_no_token(llm, option):
    guesser = 3 if option.startswith("prompt") else copy.deepcopy(oracle.shared_model("llama"))
    prompt = [5, 6, 7, 5, 6, 7, 5, 6]
    actual = generate(Sampler(**OPTIONS, seed=3), torch.tensor([prompt]), **{option: guesser})
    assert actual == ours(llm, [prompt], [3])


def test_it_draws_after_a_processor_that_is_listed_later():
    sampler, ids = Sampler(seed=3), torch.tensor(PROMPTS[:1])
    ban = transformers.SuppressTokensLogitsProcessor(generate(sampler, ids)[0])
    expected = generate(sampler, ids, logits_processor=[ban, sampler])
    assert generate(sampler, ids, logits_processor=[sampler, ban]) == expected


@pytest.mark.parametrize("padding", [dict(pad_token_id=0), dict(attention_mask=MASK)])
def test_a_loop_of_ones_own(padding):
    scores = torch.linspace(0, 1, 20).expand(3, 20)

    def loop(sampler, ids):
        for _ in range(10):
            ids = torch.cat([ids, sampler(ids, scores[: len(ids)]).argmax(1, keepdim=True)], 1)
        return ids[:, -10:].tolist()

    alone = Sampler(**OPTIONS, seed=3)
    expected = [loop(alone, torch.tensor([prompt]))[0] for prompt in PROMPTS]
    assert loop(Sampler(**OPTIONS, **padding, seed=3), PADDED) == expected


def test_a_transformers_that_cannot_be_hooked_is_refused():
    with mock.patch.object(transformers.GenerationMixin, "_get_logits_processor", lambda self: []):
        is_hooked = _transformers_hooks.edit_processors(print)
    with (
        mock.patch.object(integration, "_IS_HOOKED", is_hooked),
        pytest.raises(RuntimeError, match="cannot see the attention mask"),
    ):
        Sampler()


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
        Sampler(attention_mask=MASK)(PADDED[:1], torch.zeros(1, 20))
    for message, options in {
        "num_beams=1": dict(num_beams=2),
        "watermark": dict(watermarking_config=transformers.WatermarkingConfig()),
        "one Sampler, got 2": dict(logits_processor=[Sampler(), Sampler()]),
    }.items():
        with pytest.raises(ValueError, match=message):
            generate(Sampler(), PADDED[:1], **options)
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
