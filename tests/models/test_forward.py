"""Caches, masks, stages and losses, each against a plain forward pass."""

import dataclasses

import numpy as np
import paddle
import pytest
from scipy.special import log_softmax

from fastdeploy.models import GPTModel, InferenceParams
from tests.models import tiny
from tests.models.tiny import assert_close, random_ids

every_kind = pytest.mark.parametrize("build", [tiny.gpt, tiny.llama, tiny.hybrid])


def in_chunks(model, ids, sizes, params, mask=None):
    outputs, start = [], 0
    for size in sizes:
        params.sequence_len_offset, end = start, start + size
        part = None if mask is None else mask[..., :end]
        outputs.append(model(ids[:, start:end], None, part, inference_params=params))
        start = end
    return paddle.concat(outputs, axis=1)


@every_kind
def test_any_number_of_tokens_at_any_offset(build):
    model, params = build(), InferenceParams(2, 9)
    for seed, sizes in enumerate([[9], [3, 1, 1, 4], [1, 8]]):  # each run reuses the rows
        ids = random_ids(2, 9, seed)
        assert_close(in_chunks(model, ids, sizes, params), model(ids))


@every_kind
def test_batch_size_offset_and_swapping_rows(build):
    model, params, ids = build(), InferenceParams(3, 6), random_ids(3, 6)
    for first, last in (1, 3), (0, 1):
        params.batch_size_offset = first
        model(ids[first:last, :4], inference_params=params)
    params.swap_key_value_dict([2, 0, 0])
    params.sequence_len_offset, ids = 4, ids[[2, 0, 0]]
    assert_close(model(ids[:, 4:], inference_params=params), model(ids)[:, 4:])


def test_attention_can_go_back_but_mamba_cannot():
    model, params, ids = tiny.llama(), InferenceParams(1, 8), random_ids(1, 6)
    model(paddle.concat([ids[:, :3], random_ids(1, 4, seed=1)], 1), inference_params=params)
    params.sequence_len_offset = 3
    assert_close(model(ids[:, 3:], inference_params=params), model(ids)[:, 3:])

    model, params = tiny.hybrid(), InferenceParams(1, 8)
    model(ids, inference_params=params)
    params.sequence_len_offset = 3
    with pytest.raises(ValueError, match="row 0 holds 6 tokens, and a Mamba state cannot go back"):
        model(ids[:, 3:], inference_params=params)


def test_misused_inference_params_are_refused_and_stay_good():
    model, params, ids = tiny.hybrid(), InferenceParams(2, 6), random_ids(2, 6)
    model(ids[:, :3], inference_params=params)
    for first, past, length, message in [
        (1, 3, 1, "exceed max_batch_size 2"),
        (0, 3, 4, "exceed max_sequence_length 6"),
        (0, 4, 1, "sequence_len_offset is 4, but row 0 holds 3 tokens"),
        (-1, 3, 1, "batch_size_offset must be 0 or more"),
    ]:
        params.batch_size_offset, params.sequence_len_offset = first, past
        with pytest.raises(ValueError, match=message):
            model(ids[:, :length], inference_params=params)
    params.batch_size_offset = 0
    with pytest.raises(ValueError, match="belong to another model"):
        tiny.hybrid()(ids[:, 3:], inference_params=params)
    with pytest.raises(ValueError, match="batch_idx must hold 2 rows"):
        params.swap_key_value_dict([0, 2])
    assert_close(model(ids[:, 3:], inference_params=params), model(ids)[:, 3:])


@pytest.mark.parametrize("build", [tiny.gpt, tiny.llama])
def test_hidden_padding_changes_nothing(build):
    model, ids = build(), random_ids(2, 7)
    mask = paddle.to_tensor([[True] * 3 + [False] * 4, [False] * 7]).reshape([2, 1, 1, 7])
    positions = paddle.to_tensor([[0, 1, 2, 0, 1, 2, 3], list(range(7))])
    logits = model(ids, positions, mask)
    assert_close(logits[:1, 3:], model(ids[:1, 3:]))
    assert_close(logits[1:], model(ids[1:]))
    # The padding's own queries have every key hidden, so they ignore the mask.
    assert_close(logits[:1, :3], model(ids[:1, :3]))
    cached = in_chunks(model, ids, [4, 1, 2], InferenceParams(2, 7), mask)
    assert_close(cached, model(ids, None, mask))


def test_a_mask_cannot_reveal_the_future():
    model, ids = tiny.llama(), random_ids(1, 5)
    only_the_past = paddle.ones([1, 1, 5, 5]).tril(-1).astype("bool")
    assert_close(model(ids, None, only_the_past).squeeze(0), model(ids.t()).squeeze(1))


@pytest.mark.parametrize(
    ("build", "whole", "first", "last"),
    [(tiny.gpt, 3, 1, 2), (tiny.llama, 3, 1, 2), (tiny.hybrid, "M*-M", "M", "*-M")],
)
def test_two_stages_equal_the_whole(build, whole, first, last):
    whole, first = build(whole), build(first, post_process=False)
    last, weights = build(last, pre_process=False), whole.state_dict()
    first.load_state_dict({name: weights[name] for name in first.state_dict()})
    weights.setdefault("output_layer.weight", weights["embedding.word_embeddings.weight"])

    def in_whole(name):
        return ".".join(str(int(part) + 1) if part.isdigit() else part for part in name.split("."))

    last.load_state_dict({name: weights[in_whole(name)] for name in last.state_dict()})
    ids = random_ids(2, 5)
    with pytest.raises(ValueError, match="give set_input_tensor a Paddle tensor first"):
        last(None)
    hidden = first(ids)
    assert list(hidden.shape) == [5, 2, whole.config.hidden_size]
    last.set_input_tensor(hidden)
    for _ in range(2):  # the first call must leave its input alone
        assert_close(last(None), whole(ids), atol=0)


def test_labels_give_each_tokens_loss():
    model, ids, labels = tiny.gpt(), random_ids(2, 4), random_ids(2, 4, seed=1)
    logprobs = log_softmax(model(ids).numpy().astype("float64"), axis=-1)
    expected = -np.take_along_axis(logprobs, labels.numpy()[..., None], -1)[..., 0]
    np.testing.assert_allclose(model(ids, labels=labels).numpy(), expected, atol=1e-5)


def test_a_label_of_minus_100_has_no_loss():
    model, ids, labels = tiny.gpt(), random_ids(2, 4), random_ids(2, 4, seed=1)
    expected = model(ids, labels=labels).numpy()
    labels[0, :2] = labels[1, 3] = -100
    expected[0, :2] = expected[1, 3] = 0
    np.testing.assert_array_equal(model(ids, labels=labels).numpy(), expected)


def test_the_loss_is_accurate_over_a_large_vocabulary():
    model = tiny.scrambled(GPTModel(tiny.gpt().config, 150_000, 8))
    ids, labels = random_ids(2, 8), random_ids(2, 8, seed=1) * 1500
    model.decoder.final_norm.weight.scale_(3)
    logprobs = log_softmax(model(ids).numpy().astype("float64"), axis=-1)
    expected = -np.take_along_axis(logprobs, labels.numpy()[..., None], -1)[..., 0]
    np.testing.assert_allclose(model(ids, labels=labels).numpy(), expected, rtol=0, atol=3e-6)


def test_a_float32_residual_changes_nothing_in_float32():
    model, ids = tiny.gpt(), random_ids(2, 4)
    other = GPTModel(dataclasses.replace(model.config, fp32_residual_connection=True), 100, 16)
    other.load_state_dict(model.state_dict())
    assert_close(other(ids), model(ids), atol=0)


def test_asking_for_a_gradient_raises():
    with pytest.raises(Exception, match="are for inference"):
        tiny.gpt()(random_ids(1, 3)).sum().backward()


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"input_ids": [[0, 100]]}, ValueError, r"input_ids must lie in \[0, 100\), got 100"),
        ({"input_ids": [[0, -1]]}, ValueError, "got -1"),
        ({"input_ids": [0, 1]}, ValueError, r"input_ids must have shape \[batch, tokens\]"),
        ({"input_ids": [[0.0]]}, TypeError, "input_ids must be an int32 or int64"),
        ({"input_ids": [[0] * 17]}, ValueError, r"position_ids must lie in \[0, 16\), got 16"),
        ({"position_ids": [[0]]}, ValueError, r"position_ids must have shape \[1, 2\]"),
        ({"attention_mask": [[1, 1]]}, TypeError, "True hides a key"),
        ({"attention_mask": [[True, False]]}, ValueError, r"\[1, 4, 2, 2\], got \[1, 2\]"),
        ({"labels": [[0, -1]]}, ValueError, "labels must lie in"),
    ],
)
def test_bad_inputs(inputs, error, message):
    inputs = {"input_ids": [[1, 2]]} | inputs
    with pytest.raises(error, match=message):
        tiny.gpt()(**{name: paddle.to_tensor(value) for name, value in inputs.items()})


def test_sixteen_bits_on_the_cpu_are_refused():
    config = dataclasses.replace(
        tiny.gpt().config, params_dtype="bfloat16", use_cpu_initialization=True
    )
    with pytest.raises(TypeError, match="on the CPU a model must be float32"):
        GPTModel(config, 100, 4)(random_ids(1, 2))
