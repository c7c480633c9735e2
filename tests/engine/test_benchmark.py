"""The generation benchmark's own logic. Nothing here depends on how long anything takes."""

import sys
from functools import partial
from unittest import mock

import pytest

from benchmarks import generation, gpu_models, layers
from tests.models import oracle


def test_peers_are_checked_and_timed(llm):
    def peer(kind):
        return {kind: partial(generation.transformers_steps, oracle.shared_model(kind))}

    generation.check_tokens(llm, peer("llama"), [5, 6, 7])
    with pytest.raises(AssertionError, match="differ from those of gpt2"):
        generation.check_tokens(llm, peer("gpt2"), [5, 6, 7])
    contenders = {"ours": partial(generation.our_steps, llm), **peer("llama")}
    rows = generation.time_case(generation.Case(2, 3, 1, 1, 1), contenders, list, 4)
    assert [row["Tokens a second"] for row in rows] == ["Prefill, 3 tokens", "Decode, B = 2"]


def test_the_mixers_agree():
    with mock.patch.object(layers, "PREFILL_TOKENS", 9):
        assert layers.time_mixer(next(iter(layers.MIXERS)))["tokens"] == "9"


def test_the_models_for_a_gpu_are_checked_and_timed(tmp_path):
    with mock.patch.object(sys, "argv", ["", "--rehearse", f"--out={tmp_path}"]):
        gpu_models.main()
    assert "a prompt of 80" in (tmp_path / "models.md").read_text()

    llama = gpu_models.SMALL.models["tiny"]
    llm, weights = gpu_models.build(llama, "cpu")
    weights["decoder.layers.0.self_attention.qkv_proj.weight"][:, 0] *= -1
    with pytest.raises(AssertionError, match="log-probabilities are off"):
        gpu_models.check_logits(llm, llama, weights)
