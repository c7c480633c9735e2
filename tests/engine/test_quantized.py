"""Models that are quantized at load, and quantized checkpoints, against their values as floats."""

import functools
import json
import pickle
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import paddle.distributed as dist
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from fastdeploy import LLM, SamplingParams
from fastdeploy.models import load_pretrained
from fastdeploy.network import Levels
from fastdeploy.ops.gpu import QuantizedWeight, quantized_linear
from tests.distributed.launch import call_on_ranks
from tests.emulator import arrays
from tests.emulator.device import emulated_llm
from tests.engine import quantizers
from tests.engine.test_families import ROWS

CT = "compressed-tensors"
# Two ranks split 80 and 200 inputs in the middle of a word, a block and a group.
WIDE = {"hidden_size": 72, "intermediate_size": 200, "num_attention_heads": 4, "head_dim": 20}
WIDE |= {"num_hidden_layers": 2}
MODELS = {
    "llama": WIDE,
    "llama tied": WIDE | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 40, "n_head": 2},
    "mamba2": {},
    "qwen3_moe": WIDE | {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 88},
    "granitemoehybrid": ROWS["granitemoehybrid"] | {"num_experts_per_tok": 5},
    "qwen3_next": ROWS["qwen3_next"] | {"num_experts": 3, "num_hidden_layers": 2},
}
PROMPT = np.random.default_rng(0).integers(1, 260, 40).tolist()
PARAMS = SamplingParams(max_tokens=4, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
# The mean error of a log-probability that comes from rounding the activations to int8.
ROUNDING = 0.025
Q_PROJ = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    from tests.models import oracle  # the ranks import this module, and need no transformers

    @functools.cache
    def save(row):
        folder = tmp_path_factory.mktemp("floats")
        model = oracle.random_model(row.split()[0], **MODELS[row])
        for each in model.parameters():
            each *= 0.5 if each.ndim > 1 else 1  # wide layers would amplify the rounding
        model.save_pretrained(folder)
        return folder

    return save


def scores(llm, prompt=PROMPT, params=replace(PARAMS, max_tokens=0)):  # noqa: B008
    return scores_of(llm.generate(prompt, params)[0])


def scores_of(result):
    return np.array([each.logprob for each in result.prompt_logprobs[1:] + result.outputs.logprobs])


def distance(first, second):
    return np.abs(scores(first) - scores(second)).mean()


def matrices(llm):
    named = llm._weights.current().named_weights()
    return {
        name.removesuffix(".weight"): getattr(part, leaf).stored
        for name, part, leaf, weight in named
        if weight.output_axis is not None
    }


def bits_of(llm):
    """By the last word of each matrix's name. None is floats."""
    found = {}
    for name, held in matrices(llm).items():
        bits = held.bits if isinstance(held, QuantizedWeight) else None
        found.setdefault(name.rpartition(".")[2], set()).add(bits)
    return {name: each.pop() if len(each) == 1 else each for name, each in found.items()}


def assert_same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name].numpy(), second[name].numpy(), name)


def edit(folder, tensors=None, **config):
    """Changes quantization_config, and the tensors by a function of each, or None to drop it."""
    whole = json.loads((folder / "config.json").read_text())
    if config:
        whole["quantization_config"] |= config
    (folder / "config.json").write_text(json.dumps(whole))
    old = load_file(folder / "model.safetensors")
    new = old | {name: change and change(old.get(name)) for name, change in (tensors or {}).items()}
    kept = {name: np.ascontiguousarray(each) for name, each in new.items() if each is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("groups", "group_size", "has_order"),
    [
        (np.arange(200) // 64, 64, False),
        (np.zeros(70, int), 96, False),
        (np.arange(64, 320) // 128, 64, False),
        (np.arange(100, 200) // 64, 32, True),
        (np.arange(100) // 48, 64, True),
        (np.arange(256) % 2, 128, True),
    ],
)
def test_levels_are_packed_with_no_more_than_they_need(groups, group_size, has_order, bits):
    rng, shape = np.random.default_rng(0), (35, groups.max() + 1)
    levels = rng.integers(0, 2**bits, (35, len(groups)), np.uint8)
    scales = rng.integers(1, 9, shape).astype(np.float16)
    for zeros in np.full(shape, 2 ** (bits - 1)), rng.integers(0, 2**bits, shape):
        packed = Levels(bits, levels, scales, zeros, groups).pack()
        assert (packed.group_size, packed.order is not None) == (group_size, has_order)
        assert (packed.zeros is None) == (np.ptp(zeros) == 0)
        # A row with one input of 127 is not rounded.
        product = quantized_linear(127 * np.eye(len(groups), dtype=np.float32), packed)
        expected = (levels - zeros[:, groups]) * scales[:, groups].astype(float)
        np.testing.assert_array_equal(product.T, 127 * expected)


@pytest.mark.parametrize("quantization", ["wint8", "wint4"])
@pytest.mark.parametrize("row", MODELS)
def test_quantizing_at_load(row, quantization, floats, tmp_path):
    llm, bits = LLM(floats(row), quantization=quantization), int(quantization[-1])
    found = bits_of(llm)
    special = {"output_layer": 8, "router": None, "shared_gate": None, "position_embeddings": None}
    special["word_embeddings"] = bits if "output_layer" in found else 8
    assert found == {name: special.get(name, bits) for name in found}

    (alone,) = llm.generate(PROMPT, PARAMS)
    other = LLM(floats(row), quantization=quantization, framework="numpy", max_num_batched_tokens=9)
    crowded = other.generate([PROMPT[5:], PROMPT, PROMPT[:3]], PARAMS)[1]
    assert scores_of(crowded).tolist() == scores_of(alone).tolist()

    # Each weight is within a step of the checkpoint's, and the model computes with just those.
    exact = load_pretrained(floats(row)).state_dict()
    for name, restored in llm.model.state_dict().items():
        error, peak = (restored - exact[name]).abs().max(), exact[name].abs().max()
        assert error <= 1.2 * peak / 2 ** (bits - 1), name
    assert distance(llm, LLM(llm.model)) < ROUNDING
    assert (distance(llm, LLM(floats(row))) > 2 * ROUNDING) == (bits == 4)

    llm.save_pretrained(tmp_path / "once")
    LLM(tmp_path / "once", quantization=quantization).save_pretrained(tmp_path / "twice")
    loaded, unpickled = LLM(tmp_path / "twice"), pickle.loads(pickle.dumps(other))
    assert bits_of(unpickled) == found
    assert bits_of(loaded) == found | ({"word_embeddings": None} if "output_layer" in found else {})
    for copy in loaded, unpickled:
        assert scores(copy, params=PARAMS).tolist() == scores_of(alone).tolist()


def test_a_tied_table_is_saved_in_16_bits_and_found_in_the_head(floats, tmp_path):
    shutil.copytree(floats("llama tied"), tmp_path, dirs_exist_ok=True)
    edit(tmp_path, dict.fromkeys(load_file(tmp_path / "model.safetensors"), np.float16))
    config = json.loads((tmp_path / "config.json").read_text()) | {"dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (llm := LLM(tmp_path, quantization="wint4")).save_pretrained(tmp_path)
    table = "model.embed_tokens.weight"
    assert load_file(tmp_path / "model.safetensors")[table].dtype == np.float16
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"
    assert scores(LLM(tmp_path)).tolist() == scores(llm).tolist()
    edit(tmp_path, {table: lambda old: np.concatenate([old[:-1], old[:1]])})
    assert bits_of(LLM(tmp_path)).items() >= {("word_embeddings", None), ("output_layer", 8)}


def test_a_changed_matrix_becomes_floats_and_the_others_stay(floats, tmp_path):
    llm = LLM(floats("llama tied"), quantization="wint4")
    before = scores(llm)
    weight = llm.model.decoder.layers[0].mlp.up_proj.weight
    assert scores(llm).tolist() == before.tolist()
    weight.set_value(weight * 1.5)
    assert (after := scores(llm)).tolist() != before.tolist()
    assert (bits_of(llm)["up_proj"], bits_of(llm)["down_proj"]) == ({None, 4}, 4)
    llm.save_pretrained(tmp_path)
    assert scores(LLM(tmp_path)).tolist() == after.tolist()


@pytest.mark.parametrize(
    ("row", "name", "value"),
    [
        ("llama", "model.layers.1.self_attn.k_proj.weight", np.nan),
        ("qwen3_moe", "model.layers.0.mlp.experts.2.up_proj.weight", -np.inf),
        ("granitemoehybrid", "model.layers.1.block_sparse_moe.input_linear.weight", np.inf),
    ],
)
def test_a_weight_that_is_not_finite_is_named(row, name, value, floats, tmp_path):
    shutil.copytree(floats(row), tmp_path, dirs_exist_ok=True)
    edit(tmp_path, {name: lambda old: np.where(old == old.max(), np.float32(value), old)})
    with pytest.raises(ValueError, match=f"{name} has a NaN or an infinity"):
        LLM(tmp_path, quantization="wint8")


def test_where_the_option_is_refused(floats, tmp_path):
    with pytest.raises(ValueError, match="quantization must be one of 'wint8', 'wint4', got 4"):
        LLM(floats("llama"), quantization=4)
    with pytest.raises(ValueError, match=r"quantization, .* this model has its own"):
        LLM(load_pretrained(floats("llama")), quantization="wint8")
    packed, _ = quantizers.write(floats("llama"), tmp_path, "awq")
    with pytest.raises(ValueError, match="is already quantized, and not as wint8"):
        LLM(packed, quantization="wint8")


HEAD = {"lm_head": {}}
DYNAMIC = {r"-:.*\.0\..*down": {}, r"+:.*(gate|up|down)_proj": {"bits": 8, "group_size": 64}}
BY_NAME = quantizers.config_of(CT, sym=True)["config_groups"]
BY_NAME["group_1"] = quantizers.config_of(CT, 8, -1, True)["config_groups"]["group_0"]
BY_NAME["group_1"]["targets"] = ["re:.*o_proj", "lm_head", "Embedding"]
# A model, a method, arguments of `quantizers.write`, and the matrices whose bits are not 4.
CHECKPOINTS = {
    "gptq": ("llama", "gptq", {"sym": True}, {}),
    "gptq permuted": ("llama", "gptq", {"desc_act": True, "group_size": 64}, {}),
    "gptq v2": ("mamba2", "gptq", {"config": {"checkpoint_format": "gptq_v2"}}, {}),
    "gptq conv1d": ("gpt2", "gptq", {"group_size": 16}, {}),
    "gptq experts": ("qwen3_moe", "gptq", {"desc_act": True}, {}),
    "gptq interleaved": ("qwen3_next", "gptq", {}, {}),
    "gptq without b and a": (
        "qwen3_next",
        "gptq",
        {"modules": {"in_proj_ba": None}},
        {"rates_proj": None},
    ),
    "gptq head": (
        "llama",
        "gptq",
        {"group_size": -1, "config": {"lm_head": True}, "modules": HEAD},
        {"output_layer": 4},
    ),
    "gptq dynamic": (
        "llama",
        "gptq",
        {
            "config": {"dynamic": DYNAMIC},
            "modules": {r"\.0\..*down": None, "mlp": {"bits": 8, "group_size": 64}},
        },
        {"up_proj": 8, "down_proj": {None, 8}},
    ),
    "awq": ("llama tied", "awq", {"group_size": 64}, {}),
    "awq conv1d": ("gpt2", "awq", {}, {}),
    "awq experts": ("qwen3_moe", "awq", {"config": {"modules_to_not_convert": ["gate"]}}, {}),
    "awq half of the experts": ("qwen3_moe", "awq", {"modules": {"down": None}}, {"down": None}),
    "awq in part": (
        "llama",
        "awq",
        {"config": {"modules_to_not_convert": ["1.self_attn.k"]}, "modules": {r"1.*k_proj": None}},
        {"qkv_proj": {None, 4}},
    ),
    "ct": ("llama", CT, {"group_size": 48}, {}),
    "ct permuted": ("llama", CT, {"desc_act": True, "sym": True}, {}),
    "ct stacks": ("granitemoehybrid", CT, {"group_size": -1}, {}),
    "ct tied": (
        "llama tied",
        CT,
        {
            "sym": True,
            "config": {"config_groups": BY_NAME},
            "modules": {"o_proj|embed": {"bits": 8, "group_size": -1}},
        },
        {"out_proj": 8, "word_embeddings": 8},
    ),
    "ct targets": (
        "llama",
        CT,
        {
            "sym": True,
            "config": {"config_groups": BY_NAME, "ignore": [r"re:.*\.0\.mlp"]},
            "modules": {r"\.0\.mlp": None, "o_proj|head|embed": {"bits": 8, "group_size": -1}},
        },
        dict.fromkeys(["out_proj", "output_layer", "word_embeddings"], 8)
        | dict.fromkeys(["up_proj", "down_proj"], frozenset({None, 4})),
    ),
}


@pytest.fixture
def checkpoint(case, floats, tmp_path):
    row, method, options, _ = CHECKPOINTS[case]
    return quantizers.write(floats(row), tmp_path, method, **options)


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_a_quantized_checkpoint(case, checkpoint, tmp_path):
    packed, restored = checkpoint
    assert_same_weights(load_pretrained(packed), load_pretrained(restored))
    found, options = bits_of(llm := LLM(packed)), CHECKPOINTS[case][2]
    tables = dict.fromkeys(["word_embeddings", "position_embeddings", "output_layer", "router"])
    tables["shared_gate"] = None
    assert found == {name: (tables | CHECKPOINTS[case][3]).get(name, 4) for name in found}
    assert distance(llm, LLM(restored)) < ROUNDING

    if options.get("desc_act"):
        with pytest.raises(ValueError, match=r"_proj\.weight has permuted groups"):
            llm.save_pretrained(tmp_path / "saved")
        assert not (tmp_path / "saved").exists()
    else:
        llm.save_pretrained(tmp_path / "saved")
        assert scores(LLM(tmp_path / "saved")).tolist() == scores(llm).tolist()


def test_the_saved_tensors_are_those_that_compressed_tensors_has(floats, tmp_path):
    for method in "awq", CT:
        (tmp_path / method).mkdir()
        quantizers.write(floats("qwen3_moe"), tmp_path / method, method)
    LLM(tmp_path / "awq/packed").save_pretrained(tmp_path)
    saved, expected = (
        load_file(at / "model.safetensors") for at in (tmp_path, tmp_path / CT / "packed")
    )
    np.testing.assert_equal(saved, expected)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert {"lm_head", "model.layers.1.mlp.gate"} < set(config["ignore"])


@pytest.mark.parametrize(
    ("method", "file", "config"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_an_older_checkpoint(method, file, config, floats, tmp_path):
    packed, restored = quantizers.write(floats("llama"), tmp_path, method)
    edit(packed, {f"{Q_PROJ}.bias": lambda _: np.zeros(80, np.float16), f"{Q_PROJ}.g_idx": None})
    shutil.copy(restored / "config.json", packed)
    (packed / file).write_text(json.dumps(config))
    assert_same_weights(load_pretrained(packed), load_pretrained(restored))


def test_a_header_is_parsed_once_for_all_its_tensors(floats, tmp_path):
    packed, _ = quantizers.write(floats("qwen3_moe"), tmp_path, "gptq")
    with mock.patch.object(safetensors, "safe_open", wraps=safetensors.safe_open) as opened:
        LLM(packed)
    assert opened.call_count == 1


def with_weights(**changes):
    group = quantizers.config_of(CT)["config_groups"]["group_0"]
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("method", "tensors", "config", "message"),
    [
        ("gptq", {}, {"quant_method": "bitsandbytes"}, "quant_method .* got 'bitsandbytes'"),
        ("gptq", {}, {"bits": 3}, "bits must be one of 4, 8, got 3"),
        ("gptq", {}, {"group_size": 0}, "group_size must be from 1"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "checkpoint_format .* got 'marlin'"),
        ("gptq", {}, {"dynamic": {"(": {}}}, "is not a valid pattern"),
        ("gptq", {}, {"bits": 8}, r"q_proj.qweight .* shape \[18, 80\] .* got \[9, 80\]"),
        ("gptq", {}, {"group_size": 64}, r"q_proj.scales .* shape \[2, 80\]"),
        ("gptq", {}, {"dynamic": {"-:.*1.*q_": {}}}, f"{Q_PROJ}.qweight is quantized, but"),
        ("gptq", {}, {"modules_in_block_to_quantize": [["q_proj"]]}, "k_proj.qweight is quantized"),
        ("gptq", {"g_idx": None}, {"desc_act": True}, "lacks the tensors .*q_proj.g_idx"),
        (
            "gptq",
            {"g_idx": lambda old: old + 1},
            {},
            f"{Q_PROJ}.g_idx must name groups from 0 to 2",
        ),
        ("gptq", {"scales": lambda old: old * np.inf}, {}, f"{Q_PROJ}.scales has a NaN"),
        ("gptq", {"qzeros": np.float32}, {}, f"{Q_PROJ}.qzeros must be int32, got F32"),
        ("gptq", {"bias": lambda _: np.ones(80)}, {}, f"no use for: {Q_PROJ}.bias"),
        ("awq", {"qweight": None, "weight": lambda _: np.ones((80, 72))}, {}, "lacks .*qweight"),
        ("awq", {}, {"version": "gemv"}, "version .* got 'gemv'"),
        ("awq", {}, {"modules_to_not_convert": ["q_proj"]}, "q_proj.qweight is quantized, but"),
        (CT, {}, {"ignore": [Q_PROJ]}, f"{Q_PROJ}.weight_packed is quantized, but"),
        (CT, {}, {"format": "float-quantized"}, "format .* got 'float-quantized'"),
        (CT, {}, {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme = "),
        (CT, {}, {"config_groups": {"a": {"input_activations": {}}}}, "input_activations = "),
        (CT, {}, {"config_groups": []}, "config_groups must be a dict"),
        (CT, {}, with_weights(strategy="block"), "strategy = 'block' is not supported"),
        (CT, {}, with_weights(symmetric=True), "no use for: .*weight_zero_point"),
        (CT, {"weight_shape": lambda old: old - 1}, {}, rf"{Q_PROJ}.weight_shape must be \[80, 72"),
    ],
)
def test_a_checkpoint_that_we_cannot_honour(method, tensors, config, message, floats, tmp_path):
    packed, _ = quantizers.write(floats("llama"), tmp_path, method)
    edit(packed, {f"{Q_PROJ}.{leaf}": change for leaf, change in tensors.items()}, **config)
    with pytest.raises(ValueError, match=message):
        LLM(packed)


def test_floats_with_a_quantization_config_are_refused(floats, tmp_path):
    packed, restored = quantizers.write(floats("llama"), tmp_path, "gptq")
    shutil.copy(packed / "config.json", restored)
    with pytest.raises(ValueError, match=r"lacks the tensors layers.0.self_attn.q_proj.qweight"):
        LLM(restored)


@pytest.mark.parametrize("case", ["gptq permuted", "wint4"])
def test_on_the_cuda_kernels(case, floats, tmp_path):
    """A GPU does not round the activations, so only the error of 16 bits is left."""
    if case == "wint4":
        folder, options = floats("llama tied"), {"quantization": case}
    else:
        folder, _ = quantizers.write(floats("llama"), tmp_path, "gptq", **CHECKPOINTS[case][2])
        options = {}
    with arrays.counting() as counts:
        llm = emulated_llm(folder, "small", dtype="float16", **options)
        (result,) = llm.generate(PROMPT[:12], PARAMS)
    assert counts["graph_launches"] > 0 and bits_of(llm)["down_proj"] == 4
    expected = scores(LLM(LLM(folder, **options).model), PROMPT[:12] + result.outputs.token_ids)
    np.testing.assert_allclose(scores_of(result), expected, rtol=0, atol=0.03)


def split(folder, **options):
    return LLM(folder, tensor_parallel_size=dist.get_world_size(), **options)


def scores_of_shares(packed, restored):
    llm = split(packed)
    assert_same_weights(llm.model, split(restored).model)
    assert bits_of(llm)["qkv_proj"] == 4
    return scores(llm).tolist()


@pytest.mark.parametrize(
    "case", ["gptq experts", "gptq interleaved", "gptq conv1d", "awq", "ct stacks", "ct targets"]
)
def test_a_checkpoint_over_two_ranks(checkpoint):
    first, second = call_on_ranks(scores_of_shares, *checkpoint, size=2)
    assert first == second
    assert np.abs(first - scores(LLM(checkpoint[1]))).mean() < ROUNDING


def quantize_shares(folder):
    with pytest.raises(ValueError, match="quantization must be the same"):
        split(folder, quantization=["wint8", "wint4"][dist.get_rank()])
    llm = split(folder, quantization="wint4")
    return bits_of(llm)["down"], distance(llm, LLM(llm.model))


def test_quantizing_over_two_ranks(floats):
    for bits, error in call_on_ranks(quantize_shares, floats("qwen3_moe"), size=2):
        assert bits == 4 and error < ROUNDING
