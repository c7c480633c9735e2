"""Models split over two and four real ranks, against the same model on one."""

import os
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from fastdeploy._tensor_files import TensorFiles
from fastdeploy.devices import ranks_of_launch
from fastdeploy.models import (
    GPTModel,
    InferenceParams,
    MambaModel,
    TransformerConfig,
    mamba_stack_spec,
)
from fastdeploy.models import load_pretrained as load
from tests.distributed.launch import call_on_ranks
from tests.models.packing import random_steps, run_packed

VOCAB = 259  # neither 2 nor 4 divides it, nor the MLPs' width of 41
OPTIONS = {
    "gpt2": {"n_head": 4, "n_inner": 41, "n_positions": 20},
    "llama": {"num_attention_heads": 8, "intermediate_size": 41, "attention_bias": True},
    "nemotron_h": {"n_groups": 4, "intermediate_size": 41, "use_bias": True, "mlp_bias": True},
}
SEQUENCES = [np.random.default_rng(n).integers(0, VOCAB, n).tolist() for n in (11, 3, 20)]
SEQUENCES[1] = [0, VOCAB // 2, VOCAB - 1]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    # Imported here, since the ranks import this module and need no transformers.
    from tests.models import oracle

    folders = {kind: tmp_path_factory.mktemp(kind) for kind in OPTIONS}
    for kind, options in OPTIONS.items():
        model = oracle.random_model(kind, vocab_size=VOCAB, **options)
        (model.bfloat16() if kind == "llama" else model).save_pretrained(folders[kind])
    return folders


def load_split(folder):
    return load(folder, tensor_parallel_size=dist.get_world_size())


def padded_results(model):
    ids = paddle.to_tensor([SEQUENCES[0], SEQUENCES[2][:11]])
    heads = model.config.num_attention_heads
    mask = paddle.to_tensor(np.random.default_rng(0).random((2, heads, 11, 11)) < 0.3)
    return [model(ids).numpy(), model(ids, None, mask).numpy(), model(ids, labels=ids).numpy()]


def run_split(folder):
    sizes, read = [], TensorFiles.read

    def counted(*args):
        sizes.append((part := read(*args)).size)
        return part

    with mock.patch.object(TensorFiles, "read", counted):
        model = load_split(folder)
    whole = run_packed(model, SEQUENCES)
    cut = run_packed(model, SEQUENCES, random_steps(SEQUENCES, 6), block_size=4)
    np.testing.assert_equal(cut, whole)
    held = sum(value.numel().item() for value in model.parameters())
    return np.concatenate(whole), padded_results(model), sum(sizes), held


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", OPTIONS)
def test_a_checkpoint_gives_one_ranks_results(folders, kind, size):
    model = load(folders[kind])
    results = call_on_ranks(run_split, folders[kind], size=size)
    columns, padded, read, held = zip(*results, strict=True)

    expected = np.concatenate(run_packed(model, SEQUENCES))
    np.testing.assert_allclose(np.hstack(columns), expected, rtol=0, atol=2e-5)
    for ours, theirs in zip(padded[0], padded_results(model), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)
    np.testing.assert_equal(padded, padded[:1] * size)

    assert read == held
    # Norms, GPT-2's positions, some biases and repeated key heads are on more than one rank.
    total = sum(value.numel().item() for value in model.parameters())
    assert max(held) < (1 / size + 0.1) * total


def seeded_logits(size):
    paddle.seed(5 + dist.get_rank())  # only the first rank's counts
    sizes = {"mamba_head_dim": 4, "mamba_num_groups": 4, "mamba_state_dim": 6}
    config = TransformerConfig(
        3, 16, 4, num_query_groups=1, init_method_std=0.3, tensor_model_parallel_size=size, **sizes
    )
    models = [
        GPTModel(config, VOCAB, 11),
        MambaModel(config, mamba_stack_spec, VOCAB, 11, hybrid_override_pattern="M*-"),
    ]
    return [model(paddle.to_tensor(SEQUENCES[:1])).numpy() for model in models]


def test_a_seed_gives_one_model_on_any_number_of_ranks():
    for logits in call_on_ranks(seeded_logits, 4):
        np.testing.assert_allclose(logits, seeded_logits(1), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "size", "sizes"),
    [
        ({"num_attention_heads": 6}, 4, "1, 2, 3, 6"),
        ({"num_attention_heads": 6, "num_query_groups": 3}, 2, "1, 3, 6"),
        ({"num_attention_heads": 6, "mamba_num_groups": 2}, 3, "1, 2"),
    ],
)
def test_a_size_that_cannot_divide_is_refused_with_those_that_can(options, size, sizes):
    config = TransformerConfig(2, 12, mamba_head_dim=2, mamba_num_groups=12)
    config = replace(config, tensor_model_parallel_size=size, **options)
    with pytest.raises(ValueError, match=f"over {size} ranks, only over {sizes}$"):
        MambaModel(config, mamba_stack_spec, VOCAB, 4, hybrid_override_pattern="M*")


def test_without_a_launch_the_command_is_named(folders):
    with pytest.raises(ValueError, match=r"distributed\.launch --nproc_per_node=2"):
        load(folders["gpt2"], tensor_parallel_size=2)


def misuse(folders):
    is_odd = dist.get_rank() == 1
    with pytest.raises(ValueError, match="must be the same on every rank"):
        load_split(folders["llama" if is_odd else "gpt2"])
    with pytest.raises((FileNotFoundError, RuntimeError), match="there is no model folder"):
        load_split(folders["gpt2"] / ("typo" if is_odd else ""))
    model = load_split(folders["gpt2"])
    for ids, message in [
        ([[1, 3]], "input_ids must be the same on every rank"),
        ([[1, 2, 3]], "input_ids must be the same on every rank"),
        ([[1, VOCAB]], "input_ids must lie in"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(paddle.to_tensor(ids if is_odd else [[1, 2]]))
    cache = InferenceParams(2, 2)
    cache.batch_size_offset = int(is_odd)
    with pytest.raises(ValueError, match="batch_size_offset must be the same on every rank"):
        model(paddle.to_tensor([[1, 2]]), inference_params=cache)
    config = TransformerConfig(1, 4, 2, tensor_model_parallel_size=2)
    stage = GPTModel(config, VOCAB, 2, pre_process=False)
    stage.set_input_tensor(paddle.full([2, 1, 4], 0.25 * is_odd))
    with pytest.raises(ValueError, match="input_tensor must be the same on every rank"):
        stage(None)
    with pytest.raises(NotImplementedError, match="split over ranks has no gradient"):
        model.decoder.layers[0].mlp.up_proj(paddle.to_tensor([[1.0] * 24], stop_gradient=False))
    return model(paddle.to_tensor([[1, 2]])).numpy()


def test_misuse_on_one_rank_raises_on_all_and_harms_nothing(folders):
    expected = load(folders["gpt2"])(paddle.to_tensor([[1, 2]])).numpy()
    for logits in call_on_ranks(misuse, folders, size=2):
        np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-5)


def lose_a_rank():
    ranks, start = ranks_of_launch(2), time.monotonic()
    if ranks.rank == 1:
        os._exit(0)  # on any other status the launcher itself would end the rest
    for call in ranks.sum, lambda x: ranks.join_columns(x, 6), ranks.sum:
        with pytest.raises(RuntimeError, match="another rank has died"):
            call(paddle.ones([2, 3]))
    return time.monotonic() - start


def test_a_dead_rank_gives_an_error_at_every_later_call():
    (waited,) = call_on_ranks(lose_a_rank, size=2, dying=1)
    assert waited < 20
