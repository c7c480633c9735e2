"""A config.json means here what it means to transformers, which reads each of these too."""

import numpy as np
import pytest
import transformers

from fastdeploy.checkpoints._configs import read_config
from fastdeploy.checkpoints._families import FAMILIES
from fastdeploy.models import load_pretrained
from fastdeploy.network import attention_head_dim, kv_heads
from tests.models import oracle
from tests.models.test_checkpoints import LLAMA3, assert_matches, edit_config, edit_tensors, saved

ORIGINAL = "original_max_position_embeddings"
SHORT_LLAMA3 = {name: value for name, value in LLAMA3.items() if name != ORIGINAL}
GPT2_ALIASES = {
    "num_hidden_layers": 2,
    "hidden_size": 24,
    "num_attention_heads": 6,
    "max_position_embeddings": 96,
}
BLOCKS = ["linear_attention", "full_attention", "mlp", "linear_attention"]


@pytest.mark.parametrize(
    ("kind", "removed", "changes"),
    [
        ("llama", [], {"rope_parameters": LLAMA3, ORIGINAL: 20}),
        ("llama", ["rope_parameters"], {"rope_scaling": SHORT_LLAMA3, ORIGINAL: 20}),
        ("llama", [], {"rope_parameters": SHORT_LLAMA3}),
        ("llama", [], {"rope_parameters": LLAMA3 | {"type": "llama3", "beta_fast": 32}}),
        ("llama", [], {"rope_scaling": {"type": "linear", "factor": 2.0, ORIGINAL: 50}}),
        ("llama", [], {"rope_scaling": {"type": "linear", "factor": 2.0, "finetuned": True}}),
        ("llama", [], {"rope_parameters": {"factor": 2.0}, "rope_theta": 50.0, ORIGINAL: 20}),
        ("gpt2", ["n_positions"], {"max_position_embeddings": 96}),
        ("gpt2", ["n_layer", "n_embd"], GPT2_ALIASES | {"n_positions": 1024}),
        ("nemotron_h", ["max_position_embeddings"], {}),
        ("nemotron_h", ["layers_block_type"], {"layer_types": BLOCKS}),
        ("nemotron_h", [], {"n_groups": 8, "mamba_n_groups": 2, "mamba_dt_limit": [0.01, 0.05]}),
    ],
    ids=str,
)
def test_an_edited_config(kind, removed, changes, tmp_path):
    edit_config(saved(kind, tmp_path), *removed, **changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_matches(tmp_path, theirs)
    assert load_pretrained(tmp_path).max_sequence_length == theirs.config.max_position_embeddings


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_default_is_that_of_transformers(kind):
    def meaning(values):
        config = (spec := read_config(values)).config
        derived = {"num_query_groups": kv_heads(config), "kv_channels": attention_head_dim(config)}
        return vars(spec) | {"config": vars(config) | derived}

    given = {"layers_block_type": ["mlp"]} if kind == "nemotron_h" else {}
    written = transformers.AutoConfig.for_model(kind, **given).to_dict()
    assert meaning({"model_type": kind} | given) == meaning(written)


def test_a_missing_scaling_factor_is_named(tmp_path):
    edit_config(saved("llama", tmp_path), rope_parameters={"rope_type": "linear"})
    with pytest.raises(ValueError, match=r"config\.json of .*: linear rope scaling lacks factor"):
        load_pretrained(tmp_path)


def test_stale_rotary_buffers_are_ignored(tmp_path):
    stale = {
        f"model.{layer}rotary_emb.{name}": np.ones((1, 1, 400, 8), np.float32)
        for layer in ("", "layers.0.self_attn.")
        for name in ("inv_freq", "cos_cached", "sin_cached")
    }
    edit_tensors(saved("llama", tmp_path), lambda old: old | stale)
    assert_matches(tmp_path, oracle.shared_model("llama"))
