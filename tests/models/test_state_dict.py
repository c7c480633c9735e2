"""Saved state dicts must open in every later release. Never edit the expected values here."""

import numpy as np
import paddle
import pytest

from tests.models import tiny


def shapes(model):
    return {name: list(value.shape) for name, value in model.state_dict().items()}


def with_biases(prefix, **weights):
    return {
        f"{prefix}.{module}.{leaf}": shape if leaf == "weight" else shape[-1:]
        for module, shape in weights.items()
        for leaf in ("weight", "bias")
    }


def test_names_and_shapes_of_a_gpt():
    layer = "decoder.layers.0"
    assert shapes(tiny.gpt(1)) == {
        "embedding.word_embeddings.weight": [100, 12],
        "embedding.position_embeddings.weight": [16, 12],
        **with_biases(
            f"{layer}.self_attention", input_norm=[12], qkv_proj=[12, 36], out_proj=[12, 12]
        ),
        **with_biases(f"{layer}.mlp", input_norm=[12], up_proj=[12, 48], down_proj=[48, 12]),
        **with_biases("decoder", final_norm=[12]),
    }


def test_names_and_shapes_of_a_mamba():
    mixer = "decoder.layers.0.mixer"
    assert shapes(tiny.hybrid("M")) == {
        "embedding.word_embeddings.weight": [100, 16],
        **with_biases(mixer, input_norm=[16]),
        f"{mixer}.in_proj.weight": [16, 92],
        f"{mixer}.conv1d.weight": [56, 4],
        f"{mixer}.conv1d.bias": [56],
        **{f"{mixer}.{name}": [4] for name in ("dt_bias", "A_log", "D")},
        f"{mixer}.norm.weight": [32],
        f"{mixer}.out_proj.weight": [32, 16],
        **with_biases("decoder", final_norm=[16]),
        "output_layer.weight": [100, 16],
    }


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (tiny.gpt, [3.39294, -1.85827, -2.22109, 4.87950]),
        (tiny.llama, [-0.06987, -1.45899, -1.66223, -2.10583]),
        (tiny.hybrid, [-0.04517, 1.56687, -0.80642, 1.12108]),
    ],
)
def test_saved_values_keep_their_meaning(build, expected):
    """Names and shapes cannot show the order of the columns within a fused matrix."""
    model = build()
    model.load_state_dict(
        {
            name: np.sin(np.arange(np.prod(shape)) ** 2 + sum(name.encode())).reshape(shape)
            for name, shape in shapes(model).items()
        }
    )
    logits = model(paddle.to_tensor([[3, 1, 4, 1, 5]]))
    np.testing.assert_allclose(logits[0, -1, :4].numpy(), expected, atol=1e-4)


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="a GPU has another generator")
@pytest.mark.parametrize(
    ("build", "expected"), [(tiny.gpt, -0.71984), (tiny.llama, 0.41613), (tiny.hybrid, -24.306732)]
)
def test_a_seed_gives_the_weights_of_the_first_release(build, expected, monkeypatch):
    """Each weight has its own factor in the sum, so the order of the draws counts too."""
    monkeypatch.setattr(tiny, "scrambled", lambda model: model)
    paddle.seed(0)
    state = build().state_dict()
    assert {value.dtype for value in state.values()} == {paddle.float32}
    weights = np.concatenate([value.numpy().ravel() for value in state.values()])
    assert weights @ np.sin(np.arange(len(weights))) == pytest.approx(expected, rel=0, abs=1e-5)


def test_a_refused_state_dict_changes_nothing():
    model, ids = tiny.gpt(), tiny.random_ids(1, 3)
    before, zeros = model(ids), {name: np.zeros(shape) for name, shape in shapes(model).items()}
    last = "decoder.final_norm.bias"
    partial = {name: value for name, value in zeros.items() if name != last}
    for state, message in [
        (partial, rf"missing keys \['{last}'\]"),
        (zeros | {"extra": np.zeros(1)}, r"unexpected \['extra'\]"),
        (zeros | {last: np.zeros(13)}, rf"{last} must have shape \[12\], got \[13\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(state)
    assert model(ids).equal_all(before)
    assert model.load_state_dict(partial | {"extra": 1}, strict=False) == ([last], ["extra"])
    assert not model(ids).numpy().any()


def test_a_prefix_for_saving():
    model = tiny.gpt(1)
    assert list(model.state_dict_for_save_checkpoint("a.")) == [f"a.{n}" for n in shapes(model)]
