"""Every family of transformers against transformers. A new family needs a row in `ROWS`."""

from dataclasses import replace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from fastdeploy import LLM, SamplingParams
from fastdeploy.models import InferenceParams, load_pretrained
from tests.distributed.launch import call_on_ranks
from tests.emulator.device import emulated_llm

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 3.0, ORIGINAL: 40, "rope_theta": 300.0}
LONG_ROPE = {"short_factor": [1.0, 1.3, 2.1], "long_factor": [2.0, 3.0, 9.0]}
WINDOW = {"sliding_window": 11}
NARROW = {"moe_intermediate_size": 19}
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2, **WINDOW}
GEMMA = {"query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0, **WINDOW}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
GRANITE_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "shared_intermediate_size": 23,
    "attention_multiplier": 0.2,
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 10,
    "mamba_chunk_size": 8,
}
FALCON = {
    "mamba_d_ssm": 30,
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 10,
    "mamba_chunk_size": 8,
    "num_hidden_layers": 2,
}
FALCON_MULTIPLIERS = {
    "embedding_multiplier": 2.1,
    "lm_head_multiplier": 0.8,
    "attention_in_multiplier": 1.2,
    "key_multiplier": 0.4,
    "attention_out_multiplier": 0.7,
    "mlp_multipliers": [0.6, 1.4],
    "ssm_in_multiplier": 0.9,
    "ssm_multipliers": [0.5, 1.3, 0.7, 1.6, 0.3],
    "ssm_out_multiplier": 1.5,
}
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"], True)
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "head_dim": 16,
}
ROWS = {
    "ernie4_5": {"use_bias": True},
    "llama": {"rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False}},
    "llama mscale": {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    "qwen2 yarn": {"rope_parameters": YARN, "max_window_layers": 1, **WINDOW},
    "qwen3": {"attention_bias": True, "use_sliding_window": True, **MIXED},
    "mistral": WINDOW,
    "ministral": MIXED,
    "gemma2": {"attn_logit_softcapping": 1.5, "attention_bias": True, **GEMMA},
    "gemma3_text": {"sliding_window_pattern": 3, "rope_parameters": GEMMA_ROPES, **GEMMA},
    "phi3": {"partial_rotary_factor": 0.5, **WINDOW},
    "phi3 longrope": {
        "head_dim": 7,
        "partial_rotary_factor": 0.9,
        "rope_parameters": {"rope_type": "longrope", **LONG_ROPE},
        ORIGINAL: 90,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, **WINDOW},
    "ernie4_5_moe": {"moe_num_experts": 7, "moe_k": 3, "moe_layer_end_index": 2, **NARROW},
    "ernie4_5_moe sparse": {"moe_num_experts": 6, "moe_num_shared_experts": 0, **NARROW},
    "qwen3_moe": {"num_experts": 9, "num_experts_per_tok": 2, "mlp_only_layers": [2], **NARROW},
    "qwen3_moe normed": {
        "num_experts": 9,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "use_sliding_window": True,
        **WINDOW,
        **NARROW,
    },
    "mixtral": {"num_local_experts": 5, **WINDOW},
    "granitemoehybrid": GRANITE_HYBRID | {"num_local_experts": 5, "residual_multiplier": 0.6},
    "granitemoehybrid dense": GRANITE_HYBRID
    | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "falcon_h1": FALCON | FALCON_MULTIPLIERS | BIASES | {"mamba_rms_norm": True},
    "falcon_h1 gate first": FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "falcon_h1 no norm": FALCON | {"mamba_d_ssm": None, "attention_bias": True},
    "qwen3_5_text": DELTA | {"attention_bias": True, "linear_conv_kernel_dim": 3},
    "qwen3_next": {
        "full_attention_interval": 2,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "shared_expert_intermediate_size": 23,
        "mlp_only_layers": [1],
        **DELTA,
        **NARROW,
    },
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.2,
        "logits_scaling": 0.7,
        "mlp_bias": True,
    },
}
# As checkpoints were published before transformers 5: what they lack, and what they have.
OLDER = {
    "qwen2": (["layer_types", "rope_parameters"], {"rope_theta": 10000.0}),
    "qwen2 yarn": (
        ["layer_types", "rope_parameters"],
        {"rope_theta": 300, "rope_scaling": {"type": "yarn", "factor": 3, ORIGINAL: 40}, **WINDOW},
    ),
    "ministral": ([], {"model_type": "mistral"}),
    "gemma2": (["layer_types", "rope_parameters"], {}),
    "gemma3_text": (
        ["layer_types", "rope_parameters"],
        {
            "rope_theta": 900,
            "rope_local_base_freq": 70,
            "rope_scaling": {"rope_type": "linear", "factor": 3},
            "sliding_window_pattern": 3,
        },
    ),
    "phi3 longrope": (
        ["rope_parameters"],
        {"rope_scaling": {"type": "su", **LONG_ROPE}, "partial_rotary_factor": 0.9},
    ),
    "qwen3_moe": (["num_local_experts"], {"num_experts": 9}),
    "granitemoehybrid": ([], {"layer_types": ["mamba", "attention"] * 2}),
    "falcon_h1": (
        ["rope_parameters", "time_step_limit"],
        {"rope_theta": 1e4, "rope_scaling": None},
    ),
    "qwen3_next": (
        ["layer_types", "rope_parameters"],
        {"full_attention_interval": 2, "rope_theta": 10000, "partial_rotary_factor": 0.25},
    ),
    "smollm3": (["layer_types", "no_rope_layers"], {}),
}
# Between them they have every option of a layer.
VARIED = [
    "ernie4_5_moe",
    "gemma2",
    "gemma3_text",
    "phi3 longrope",
    "granitemoehybrid",
    "falcon_h1",
    "qwen3_next",
]
RECURRENT = "granitemoehybrid", "falcon_h1", "qwen3_next", "qwen3_5"
PROMPT = np.random.default_rng(0).integers(1, 260, 70).tolist()
PARAMS = SamplingParams(max_tokens=6, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)


@pytest.fixture(scope="module")
def oracle():
    from tests.models import oracle  # the ranks import this module, and need no transformers

    return oracle


@pytest.fixture
def saved(row, oracle, tmp_path):
    theirs = oracle.random_model(row.split()[0], **ROWS[row])
    theirs.save_pretrained(tmp_path)
    return tmp_path, theirs


def scores_of(result):
    return [each.logprob for each in result.prompt_logprobs[1:] + result.outputs.logprobs]


def assert_matches(result, theirs):
    import torch

    ids = torch.tensor([PROMPT + result.outputs.token_ids])
    expected = theirs(ids).logits[0, :-1].log_softmax(-1).gather(1, ids.T[1:])[:, 0]
    np.testing.assert_allclose(scores_of(result), expected, rtol=0, atol=5e-4)


def generate(folder, **options):
    return LLM(folder, max_num_batched_tokens=27, **options).generate(PROMPT, PARAMS)[0]


def test_every_family_has_a_row(oracle):
    from fastdeploy.checkpoints._families import FAMILIES

    assert {row.split()[0] for row in ROWS} | {*oracle.KINDS} == FAMILIES.keys()


@pytest.mark.parametrize("row", ROWS)
def test_log_probabilities(row, saved):
    folder, theirs = saved
    assert_matches(result := generate(folder), theirs)
    # The same bits in a batch, after a shared prefix, and with drafts.
    llm = LLM(folder, draft_model=None if row.startswith(RECURRENT) else folder)
    llm.generate(PROMPT[:65], PARAMS)
    crowded = llm.generate([PROMPT[5:], PROMPT, PROMPT[:3]], PARAMS)[1]
    assert scores_of(crowded) == scores_of(result)
    # A prompt that is not scored skips the last MLP for all but its last token.
    unscored = llm.generate(PROMPT, replace(PARAMS, prompt_logprobs=None, cache_salt="cold"))[0]
    assert unscored.outputs == result.outputs


@pytest.mark.parametrize("row", OLDER)
def test_older_spellings(row, saved):
    from tests.models.test_checkpoints import edit_config

    (folder, theirs), (removed, changes) = saved, OLDER[row]
    edit_config(folder, "dtype", *removed, torch_dtype="float32", **changes)
    assert_matches(generate(folder), theirs)


@pytest.mark.parametrize("row", ROWS)
def test_a_paddle_model_is_saved_as_its_family(row, saved, oracle, tmp_path):
    import transformers

    folder, theirs = saved
    LLM(load_pretrained(folder)).save_pretrained(tmp_path / "copy")
    assert_matches(result := generate(tmp_path / "copy"), theirs)
    load = transformers.AutoModelForCausalLM.from_pretrained
    copy = load(tmp_path / "copy", **oracle.PLAIN).requires_grad_(False)
    assert_matches(result, copy)


@pytest.mark.parametrize("row", ["falcon_h1", "qwen3_next"])
def test_a_recurrent_model_as_paddle_layers(saved):
    import torch

    (folder, theirs), ids = saved, paddle.to_tensor([PROMPT[:35], PROMPT[35:]])
    llm, cache = LLM(folder), InferenceParams(2, 35)
    llm.model(ids[:, :20], inference_params=cache)
    cache.swap_key_value_dict([1, 0])
    cache.sequence_len_offset = 20
    logits = llm.model(ids[::-1, 20:], inference_params=cache).numpy()[::-1]
    expected = theirs(torch.tensor(ids.numpy())).logits[:, 20:]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=5e-4)
    assert_matches(llm.generate(PROMPT, PARAMS)[0], theirs)


@pytest.mark.parametrize("row", ["gemma2"])
def test_a_mask_with_a_window_and_a_cap(saved):
    import torch

    (folder, theirs), kept = saved, np.ones((1, len(PROMPT)), bool)
    kept[0, [2, 30, 31]] = False
    expected = theirs(torch.tensor([PROMPT]), attention_mask=torch.tensor(kept)).logits
    hidden = paddle.to_tensor(~kept[:, None, None])
    logits = load_pretrained(folder)(paddle.to_tensor([PROMPT]), attention_mask=hidden)
    np.testing.assert_allclose(logits.numpy(), expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("row", VARIED)
def test_on_the_cuda_kernels(saved):
    folder, theirs = saved
    llm = emulated_llm(folder, dtype="float32", max_num_batched_tokens=66)
    assert_matches(llm.generate(PROMPT, PARAMS)[0], theirs)


@pytest.mark.parametrize("row", ["ernie4_5_moe"])
def test_ernies_router_stays_in_float32(saved, monkeypatch):
    """In 16 bits, two experts' scores could round to the same number."""
    from fastdeploy.network import _experts

    seen, route = set(), _experts.moe_route
    monkeypatch.setattr(
        _experts,
        "moe_route",
        lambda scores, *args, **options: (
            seen.add(getattr(scores, "dtype", None)) or route(scores, *args, **options)
        ),
    )
    emulated_llm(saved[0], dtype="bfloat16").generate(PROMPT, SamplingParams(max_tokens=2))
    assert seen == {np.dtype(np.float32), None}  # a recorded step shows no dtype


def generate_split(folder):
    return generate(folder, tensor_parallel_size=dist.get_world_size())


@pytest.mark.parametrize("row", VARIED)
def test_on_two_ranks(saved):
    folder, theirs = saved
    for result in call_on_ranks(generate_split, folder, size=2):
        assert_matches(result, theirs)


@pytest.mark.parametrize("row", VARIED)
def test_a_next_turn_goes_on_from_the_cache(saved):
    llm, params = LLM(saved[0]), replace(PARAMS, prompt_logprobs=None)
    turn = [*PROMPT, *llm.generate(PROMPT, params)[0].outputs.token_ids, 5]
    (result,) = llm.generate(turn, params)
    assert result.num_cached_tokens == len(turn) - 2
    assert [result] == llm.generate(turn, replace(params, cache_salt="cold"))


with_longrope = pytest.mark.parametrize("row", ["phi3 longrope"])
# The original context is 90 tokens. These stay short, grow past it, or start past it.
AROUND_90 = [(PROMPT * 2)[:length] for length in (70, 87, 90, 91, 140)]


def assert_matches_at_its_length(result, theirs):
    """Each token's logits are those of a fresh reading of all that was known before it."""
    import torch

    prompt, ids = result.prompt, torch.tensor([result.prompt + result.outputs.token_ids])
    rows = [theirs(ids[:, : len(prompt)]).logits[0]]
    rows += [theirs(ids[:, :end]).logits[0, -1:] for end in range(len(prompt) + 1, ids.shape[1])]
    expected = torch.cat(rows).log_softmax(-1).gather(1, ids.T[1:])[:, 0]
    np.testing.assert_allclose(scores_of(result), expected, rtol=0, atol=5e-4)


@with_longrope
def test_longrope_past_its_original_context(saved):
    folder, theirs = saved
    results = LLM(folder, max_num_batched_tokens=50).generate(AROUND_90, PARAMS)
    for result in results:
        assert_matches_at_its_length(result, theirs)
    drafting = LLM(folder, draft_model=folder)
    assert [drafting.generate(prompt, PARAMS)[0] for prompt in AROUND_90] == results


@with_longrope
def test_longropes_two_forms_share_no_prefix(saved):
    llm, params = LLM(saved[0]), replace(PARAMS, prompt_logprobs=None)
    short, long = AROUND_90[0], AROUND_90[-1]
    results = [llm.generate(prompt, params)[0] for prompt in (short, long, short, long)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 64, 128]
    assert results[:2] == results[2:]


@with_longrope
def test_longropes_two_forms_in_one_graph(saved):
    folder, theirs = saved
    llm = emulated_llm(folder, "small", dtype="float32")
    for result in llm.generate([PROMPT[:3], AROUND_90[1]], PARAMS):
        assert_matches_at_its_length(result, theirs)


@with_longrope
def test_longrope_in_a_paddle_model(saved, oracle):
    (folder, theirs), ids = saved, paddle.to_tensor([PROMPT * 2])
    model, cache = load_pretrained(folder), InferenceParams(1, 140)
    expected = oracle.logits(theirs, ids.numpy())
    parts = [model(ids[:, :91], inference_params=cache)]
    cache.sequence_len_offset = 91
    parts.append(model(ids[:, 91:], inference_params=cache))
    np.testing.assert_allclose(paddle.concat(parts, 1).numpy(), expected, rtol=0, atol=5e-4)

    cache.sequence_len_offset = 0
    model(ids[:, :90], inference_params=cache)
    cache.sequence_len_offset = 90
    with pytest.raises(ValueError, match="past 90 tokens LongRoPE gives the cached ones other"):
        model(ids[:, 90:91], inference_params=cache)


@pytest.mark.parametrize(
    ("kind", "text", "vision", "others"),
    [
        (
            "gemma3",
            WINDOW | {"final_logit_softcapping": 2.0},
            {"image_size": 8},
            {"mm_tokens_per_image": 4},
        ),
        ("qwen3_5", DELTA, {"out_hidden_size": 42, "num_position_embeddings": 4}, {}),
    ],
)
def test_the_text_model_beside_a_vision_tower(kind, text, vision, others, oracle, tmp_path):
    import transformers

    from tests.models.test_checkpoints import edit_tensors

    text = oracle.random_model(f"{kind}_text", **text).config.to_dict()
    sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=sizes | vision | {"patch_size": 4}, **others
    )
    theirs = oracle.scrambled(config, transformers.AutoModelForImageTextToText)
    theirs.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda old: old | {"mtp.fc.weight": np.ones((2, 2), np.float32)})
    assert_matches(generate(tmp_path), theirs)
    LLM(tmp_path).save_pretrained(tmp_path / "text")
    assert_matches(generate(tmp_path / "text"), theirs)


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ("qwen3", {"model_type": "bert"}, "model_type must be .*ernie4_5.*got 'bert'"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias = True is not supported"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 4}, "layer_types .*chunked_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types must be a list with"),
        ("qwen3", {"use_sliding_window": False}, "layer_types .*got 'sliding_attention'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "layer_types .*sliding"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "multiple of linear_num_key_heads"),
        ("falcon_h1", {"projectors_bias": False}, "projectors_bias must equal mamba_proj_bias"),
        ("falcon_h1", {"mlp_multipliers": [1.0]}, "mlp_multipliers must have 2 numbers"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be from"),
        ("mistral", {"sliding_window": -1}, "sliding_window must be 1 or more"),
    ],
)
def test_what_is_not_implemented_is_named(saved, changes, message):
    from tests.models.test_checkpoints import edit_config

    edit_config(saved[0], **changes)
    with pytest.raises(ValueError, match=message):
        LLM(saved[0])
