"""Checkpoints that transformers saved, loaded here and compared with it."""

import copy
import json
import os
from dataclasses import replace
from unittest import mock

import numpy as np
import paddle
import pytest
import torch
from safetensors.numpy import load_file, save_file

from fastdeploy.checkpoints import Checkpoint, open_model
from fastdeploy.models import InferenceParams, MambaModel, load_pretrained, mamba_stack_spec
from tests.backends import NumPy
from tests.models import oracle

IDS = np.random.default_rng(0).integers(0, oracle.VOCAB, (2, 21))
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 100,
}


def assert_matches(folder, theirs):
    """In one pass, and cached in uneven parts."""
    model, ids = load_pretrained(folder, dtype="float32"), paddle.to_tensor(IDS)
    expected, params = oracle.logits(theirs, IDS), InferenceParams(*IDS.shape)
    np.testing.assert_allclose(model(ids).numpy(), expected, rtol=0, atol=1e-4)
    for start, end in (0, 11), (11, 12), (12, 15), (15, 21):
        params.sequence_len_offset = start
        logits = model(ids[:, start:end], inference_params=params)
        np.testing.assert_allclose(logits.numpy(), expected[:, start:end], rtol=0, atol=1e-4)


def saved(kind, folder):
    oracle.shared_model(kind).save_pretrained(folder)
    return folder


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {name: value for name, value in config.items() if name not in removed}
    (folder / "config.json").write_text(json.dumps(kept | changes))


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in oracle.KINDS),
        ("gpt2", {"activation_function": "gelu", "n_inner": 30, "tie_word_embeddings": False}),
        ("gpt2", {"activation_function": "relu", "scale_attn_weights": False}),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1}),
        ("llama", {"mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
        ("mamba2", {"time_step_limit": (0.01, 0.05), "use_bias": True, "use_conv_bias": False}),
        ("mamba2", {"conv_kernel": 2, "n_groups": 1, "tie_word_embeddings": True}),
        ("nemotron_h", {"mlp_hidden_act": "gelu", "mlp_bias": True, "use_bias": True}),
    ],
    ids=str,
)
def test_logits_match(kind, options, tmp_path):
    theirs = oracle.random_model(kind, **copy.deepcopy(options))
    theirs.save_pretrained(tmp_path)
    assert_matches(tmp_path, theirs)


@pytest.mark.parametrize("kind", oracle.KINDS)
def test_the_mean_loss_matches(kind, tmp_path):
    """With a few likely tokens among very many, a careless sum drops the unlikely ones."""
    theirs, labels = oracle.random_model(kind, vocab_size=150_000), IDS * 500
    theirs.lm_head.weight *= 4
    theirs.save_pretrained(tmp_path)
    labels[0, :7] = labels[1, -3:] = -100
    ids, shifted = paddle.to_tensor(IDS[:, :-1]), labels[:, 1:]
    # transformers' loss, but in float64: in its own float32 it is off by over 1e-5 here.
    logits = torch.as_tensor(oracle.logits(theirs, IDS[:, :-1])).double()
    expected = torch.nn.functional.cross_entropy(logits.mT, torch.as_tensor(shifted))
    losses = load_pretrained(tmp_path)(ids, labels=paddle.to_tensor(shifted)).numpy()
    mean = losses.sum(dtype=np.float64) / (shifted != -100).sum()
    assert mean == pytest.approx(expected.item(), rel=0, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_shards_in_any_float_dtype(dtype, tmp_path):
    theirs = oracle.random_model("nemotron_h").to(dtype)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches(tmp_path, theirs.float())


def test_configs_from_transformers_4(tmp_path):
    theirs = oracle.random_model("llama", rope_parameters=LLAMA3 | {"rope_theta": 500.0})
    theirs.save_pretrained(tmp_path / "a")
    edit_config(tmp_path / "a", "rope_parameters", rope_theta=500, rope_scaling=LLAMA3)
    assert_matches(tmp_path / "a", theirs)

    folder = saved("nemotron_h", tmp_path / "b")
    old = {"hybrid_override_pattern": "M*-M", "time_step_limit": [0, float("inf")]}
    edit_config(folder, "layers_block_type", **old)
    assert_matches(folder, oracle.shared_model("nemotron_h"))


def test_a_folder_as_users_keep_it(tmp_path, monkeypatch):
    blobs, folder = saved("gpt2", tmp_path / "blobs"), tmp_path / "my models" / "模型 [v2]"
    folder.mkdir(parents=True)
    (folder / "model.safetensors").symlink_to(os.path.relpath(blobs / "model.safetensors", folder))
    windows_text = "\ufeff" + (blobs / "config.json").read_text().replace("\n", "\r\n")
    (folder / "config.json").write_bytes(windows_text.encode())
    for extra in "._model.safetensors", "optimizer.safetensors", "model.safetensors.index.json":
        (folder / extra).write_text("left over")
    (folder / "checkpoint-500").mkdir()
    (tmp_path / "latest").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in folder, f"{folder}/", "latest", "~/latest":
        assert_matches(name, oracle.shared_model("gpt2"))


def test_a_tied_head_under_either_name_or_both(tmp_path):
    theirs, table, head = oracle.random_model("gpt2"), "transformer.wte.weight", "lm_head.weight"
    for edit in (lambda old: old | {head: old[table]}, lambda old: {head: old.pop(table)} | old):
        edit_tensors(saved("gpt2", tmp_path), edit)
        assert load_pretrained(tmp_path).output_layer is None
        assert_matches(tmp_path, theirs)
    edit_tensors(saved("gpt2", tmp_path), lambda old: old | {head: -old[table]})
    theirs.lm_head.weight = torch.nn.Parameter(-theirs.lm_head.weight)
    assert_matches(tmp_path, theirs)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt2", {"model_type": "bert"}, "model_type must be one of .* got 'bert'"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "not a causal language model"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention = True is not supported"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "mish"}, "activation_function .* got 'mish'"),
        ("gpt2", {"n_layer": None}, "config.json of .*: n_layer is missing"),
        ("gpt2", {"n_layer": "2"}, "must be an int, got '2'"),
        ("gpt2", {"n_layer": 1}, r"no use for: transformer\.h\.1\."),
        ("gpt2", {"n_layer": 3}, r"lacks the tensors h\.2\.ln_1\.weight, .* and 7 more"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quant_method .* got 'fp8'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "rope_type .* got 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "got 'dynamic'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"attention_bias": True}, r"lacks the tensors layers.0.self_attn.q_proj.bias"),
        ("llama", {"num_key_value_heads": 3}, r"k_proj\.weight .* \[24, 24\] .* got \[16, 24\]"),
        ("mamba2", {"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ("nemotron_h", {"layers_block_type": ["mamba", "moe"]}, "mixture-of-experts"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window = 8 is not supported"),
    ],
    ids=str,
)
def test_configs_that_we_cannot_honour(kind, changes, message, tmp_path):
    edit_config(saved(kind, tmp_path), **changes)
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path)


def test_an_integer_tensor_is_named(tmp_path):
    name = "model.norm.weight"
    edit_tensors(saved("llama", tmp_path), lambda old: old | {name: old[name].astype(np.int8)})
    with pytest.raises(ValueError, match=f"{name} must be a float .* got I8"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_cut_off_file_is_named(file, kept, tmp_path):
    path = saved("gpt2", tmp_path) / file
    path.write_bytes(path.read_bytes().rstrip()[:kept])
    with pytest.raises(ValueError, match=f"{file} is (cut off|not valid JSON)"):
        load_pretrained(tmp_path)


def test_missing_files_are_named(tmp_path):
    oracle.shared_model("llama").save_pretrained(tmp_path, max_shard_size="30KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    shard.symlink_to("moved")
    for removed, message in [
        (shard, rf"has no {shard.name} \(it is a broken link\)"),
        (tmp_path / "model.safetensors.index.json", f"has no {shard.name}$"),
        (tmp_path / "config.json", "from safetensors files only"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            load_pretrained(tmp_path)
        removed.unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="there is no model folder"):
        load_pretrained(str(tmp_path / "typo"))
    with pytest.raises(NotADirectoryError, match="give the model's folder"):
        load_pretrained(min(tmp_path.glob("*.safetensors")))


@pytest.mark.parametrize("places", [None, [], {}, "a", {"w": None}, {"w": ["a"]}, {"w": "../a"}])
def test_a_damaged_index_is_named(places, tmp_path):
    (saved("gpt2", tmp_path) / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(ValueError, match=r"weight_map of .*index\.json must name files beside it"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_end_tokens(file, tmp_path):
    def read(ids):
        (tmp_path / "config.json").write_text('{"vocab_size": 9, "eos_token_id": 1}')
        (tmp_path / file).write_text(json.dumps({"vocab_size": 9, "eos_token_id": ids}))
        return Checkpoint(tmp_path).eos_token_ids()

    assert [read(ids) for ids in (0, [8, 2], [], [-1, 3, 9])] == [(0,), (8, 2), (), (3,)]
    assert read(None) == (() if file == "config.json" else (1,))
    for ids in [None], [[50256]], "2", 2.5, True, {}:
        with pytest.raises(ValueError, match=f"eos_token_id in .*/{file} must be an id or a list"):
            read(ids)


def test_a_revision_is_for_the_hub(tmp_path):
    with pytest.raises(ValueError, match=r"revision 'v2' is for a model on the hub.* is a folder"):
        Checkpoint(saved("gpt2", tmp_path), "v2")
    with pytest.raises(TypeError, match="revision must be text"):
        Checkpoint("some/model", 2)


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="is about the CPU")
def test_sixteen_bits_need_a_gpu(tmp_path):
    for dtype in "float16", "bfloat16":
        with NumPy("portable").active(), pytest.raises(ValueError, match=f"{dtype} needs a GPU"):
            load_pretrained(saved("gpt2", tmp_path), dtype=dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_as_a_gpu_would_hold_them(dtype, tmp_path):
    """They cannot run on the CPU, but they can be loaded, saved and read back."""
    theirs = oracle.random_model("mamba2").to(getattr(torch, dtype))
    theirs.save_pretrained(tmp_path)

    def open_for_a_gpu(checkpoint, _, *options):
        return open_model(checkpoint, mock.Mock(is_gpu=True), *options)

    with mock.patch("fastdeploy.checkpoints.open_model", open_for_a_gpu):
        narrow = load_pretrained(tmp_path)
    mixer = narrow.decoder.layers[0].mixer
    assert (mixer.in_proj.weight.dtype, mixer.A_log.dtype) == (
        getattr(paddle, dtype),
        paddle.float32,
    )
    paddle.save(narrow.state_dict(), str(tmp_path / "saved"))
    wide = MambaModel(
        replace(narrow.config, params_dtype="float32"), mamba_stack_spec, oracle.VOCAB, 9
    )
    wide.load_state_dict(paddle.load(str(tmp_path / "saved")))
    expected = oracle.logits(theirs.float(), IDS)
    np.testing.assert_allclose(wide(paddle.to_tensor(IDS)).numpy(), expected, rtol=0, atol=1e-4)
