"""One step for every framework: on the CPU all give the same bits, and each needs only itself."""

import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import paddle
import pytest
import torch

from fastdeploy import LLM
from fastdeploy.engine import _runner
from tests.engine.test_generate import LONG, MIXED, PROMPTS, tokens
from tests.models import oracle

SCORED = [replace(params, logprobs=2, prompt_logprobs=1) for params in MIXED]
SEEDERS = {"paddle": paddle.seed, "torch": torch.manual_seed, "numpy": np.random.seed}


@pytest.mark.parametrize("kind", oracle.KINDS)
def test_the_same_bits_on_each_and_through_paddles_layers(kind, folder_of):
    llms = [LLM(folder_of(kind), framework=name, max_num_batched_tokens=19) for name in SEEDERS]
    first, *others = (llm.generate(PROMPTS, SCORED) for llm in llms)
    assert others == [first] * 2
    llms[0].model.decoder.register_forward_pre_hook(lambda *_: None)
    assert llms[0].generate(PROMPTS, SCORED) == first


@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_long_steps_and_hybrids_make_no_call_from_python(kind, folder_of):
    llm, params = LLM(folder_of(kind), framework="numpy"), replace(LONG, max_tokens=3)
    llm.generate([1, 2], params)
    llm.generate([3] * 100, params)  # a hybrid stops to save a state, in a step with no draw
    with (
        mock.patch.object(_runner, "record", side_effect=AssertionError),
        mock.patch("fastdeploy.network.Model.hidden_states", side_effect=AssertionError),
    ):
        assert len(tokens(llm.generate([5] * 300, params))[0]) == 3


@pytest.mark.parametrize("framework", SEEDERS)
def test_the_frameworks_generator_seeds_a_request(framework, folder_of):
    llm, runs = LLM(folder_of("llama"), framework=framework), []
    for seed in 3, 3, 4:
        SEEDERS[framework](seed)
        runs.append(tokens(llm.generate("a", replace(LONG, seed=None))))
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(("framework", "absent"), [("numpy", "paddle torch"), ("torch", "paddle")])
def test_where_the_others_are_not_installed(framework, absent, folder_of, llm):
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent.split()}))
from fastdeploy import LLM, SamplingParams
print(LLM(sys.argv[1], framework={framework!r}).generate("a", {LONG!r})[0].outputs.token_ids)
LLM(sys.argv[1])
"""
    done = subprocess.run(
        [sys.executable, "-c", script, folder_of("llama")], capture_output=True, text=True
    )
    assert done.stdout == f"{tokens(llm.generate('a', LONG))[0]}\n", done.stderr
    assert "needs the package paddle" in done.stderr and "'numpy' needs none" in done.stderr


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"framework": "jax"}, ValueError, "framework must be one of"),
        ({"device": "tpu"}, ValueError, "device must be like"),
        ({"framework": "numpy", "device": "cuda"}, ValueError, "'numpy' has no GPU"),
        ({"framework": "torch", "device": "cuda:99"}, RuntimeError, "no CUDA device cuda:99"),
        ({"device": "cuda:99"}, RuntimeError, "no GPU to use"),
        ({"framework": "torch", "tensor_parallel_size": 2}, ValueError, "needs the framework"),
        ({"gpu_memory_utilization": 1.5}, ValueError, "gpu_memory_utilization must be"),
    ],
    ids=str,
)
def test_what_cannot_be_had(options, error, message, folder_of):
    with pytest.raises(error, match=message):
        LLM(folder_of("llama"), **options)


def test_only_paddle_has_layers(folder_of):
    with pytest.raises(AttributeError, match="the framework is 'numpy'"):
        _ = LLM(folder_of("llama"), framework="numpy").model
