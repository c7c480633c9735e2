"""The generation benchmark's own logic. Nothing here depends on how long anything takes."""

from unittest import mock

import pytest

from benchmarks import generation
from tests.models import oracle

PROMPTS = [[5, 6, 7], [8, 9, 10]]


def test_a_decode_step_is_timed_only_if_its_tokens_are_right(llm):
    row = generation.time_decode(llm, oracle.shared_model("llama"), PROMPTS, 2)
    assert "| batch | step, ms |" in generation.table([row])
    with pytest.raises(AssertionError, match="greedy tokens differ"):
        generation.time_decode(llm, oracle.shared_model("gpt2"), PROMPTS, 2)


def test_the_mixers_agree():
    with mock.patch.object(generation, "PREFILL_TOKENS", 9):
        assert generation.time_mixer(next(iter(generation.MIXERS)))["tokens"] == "9"
