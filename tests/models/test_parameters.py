"""A model's weights behave as the parameters of any Paddle layer."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

from fastdeploy.models import GPTModel, _layers, load_pretrained
from tests.models import oracle, tiny
from tests.models.packing import run_packed
from tests.models.tiny import assert_close

IDS = tiny.random_ids(2, 5)

pytestmark = pytest.mark.skipif(paddle.get_device() != "cpu", reason="is about the CPU")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    oracle.random_model("llama").bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def model(folder):
    return load_pretrained(folder)


def up_proj(model):
    return model.decoder.layers[1].mlp.up_proj


def values(model):
    return {name: value.numpy() for name, value in model.state_dict().items()}


def rebuilt(model, weights=None):
    """A model that has never run, with these weights."""
    fresh = GPTModel(
        model.config,
        oracle.VOCAB,
        9,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=False,
    )
    fresh.load_state_dict(weights or values(model))
    return fresh


def test_a_state_dict_is_float32(model):
    theirs = oracle.random_model("llama").bfloat16().float()
    state = model.state_dict()
    assert {value.dtype for value in state.values()} == {paddle.float32}
    assert np.array_equal(state["output_layer.weight"].numpy(), theirs.lm_head.weight)
    down = state["decoder.layers.0.mlp.down_proj.weight"].numpy()
    assert np.array_equal(down, theirs.model.layers[0].mlp.down_proj.weight.T)


def assign(layer):
    layer.weight = layer.create_parameter(layer.weight.shape)


CHANGES = {
    "set_value": lambda m: up_proj(m).weight.set_value(up_proj(m).weight * 1.001),
    "in place": lambda m: up_proj(m).weight.scale_(1.001),
    "an item": lambda m: m.embedding.word_embeddings.weight.__setitem__(IDS[0, 0].item(), 0.1),
    "a norm": lambda m: m.decoder.final_norm.weight.scale_(2),
    "a new parameter": lambda m: assign(up_proj(m)),
    "parameters()": lambda m: [value.scale_(1.001) for value in m.parameters()],
    "load_state_dict": lambda m: m.load_state_dict({k: v / 3 for k, v in values(m).items()}),
    "set_state_dict": lambda m: m.set_state_dict({k: v / 3 for k, v in values(m).items()}),
    "two layers swapped": lambda m: setattr(
        m.decoder, "layers", nn.LayerList(list(m.decoder.layers)[::-1])
    ),
    "a layer replaced": lambda m: m.decoder.layers.__setitem__(
        0, copy.deepcopy(m.decoder.layers[1])
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_at_the_next_call(model, change):
    before = model(IDS)
    CHANGES[change](model)
    after = model(IDS)
    assert not after.equal_all(before)
    assert_close(after, rebuilt(model)(IDS), atol=0)


@pytest.mark.parametrize(
    "handle",
    [lambda w: w, lambda w: w.detach(), lambda w: w[2:5], lambda w: w.reshape([-1])],
    ids=["itself", "detached", "a slice", "reshaped"],
)
def test_a_weight_that_someone_kept_stays_live(model, handle):
    kept = handle(up_proj(model).weight)
    for _ in range(2):
        before = model(IDS)
        kept.scale_(2)
        assert not model(IDS).equal_all(before)
    assert_close(model(IDS), rebuilt(model)(IDS), atol=0)


def test_a_copy_has_weights_of_its_own(model):
    before, other = model(IDS), copy.deepcopy(model)
    assert_close(other(IDS), before, atol=0)
    up_proj(other).weight.scale_(2)
    other.decoder.final_norm.weight.scale_(2)
    assert_close(other(IDS), rebuilt(other)(IDS), atol=0)
    assert not other(IDS).equal_all(before)
    assert_close(model(IDS), before, atol=0)


def test_two_models_can_share_a_parameter(model, folder):
    other = load_pretrained(folder)
    up_proj(other).weight = up_proj(model).weight
    before = other(IDS)
    up_proj(model).weight.scale_(2)
    assert not other(IDS).equal_all(before)
    assert_close(other(IDS), model(IDS), atol=0)


def test_hooks_see_tensors_and_can_replace_them(model):
    before, seen = model(IDS), []
    hooks = [
        up_proj(model).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape)),
        up_proj(model).register_forward_post_hook(lambda _, __, out: (out[0] * 2, out[1])),
    ]
    hooked = [model(IDS), model(IDS)]
    assert seen == [[10, 24]] * 2
    for hook in hooks:
        hook.remove()
    assert_close(model(IDS), before, atol=0)
    up_proj(model).weight.scale_(2)
    for logits in hooked:
        assert_close(logits, model(IDS), atol=0)


def test_a_layer_of_the_users_own_runs_at_each_call(model):
    class Scaled(nn.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.factor = inner, 1

        def forward(self, x):
            return self.inner(x)[0] * self.factor, None

    before, mlp = model(IDS), model.decoder.layers[1].mlp
    mlp.up_proj = Scaled(mlp.up_proj)
    assert_close(model(IDS), before, atol=0)
    mlp.up_proj.factor = 2
    assert not model(IDS).equal_all(before)


def test_training_through_a_layer(model):
    layer, table, before = up_proj(model), model.embedding.word_embeddings, model(IDS)
    weight, rows = layer.weight.numpy(), table.weight.numpy()[[3, 3, 7]]
    layer.weight.stop_gradient = table.weight.stop_gradient = False

    layer(table(paddle.to_tensor([3, 3, 7])))[0].sum().backward()
    model(IDS)  # which must keep their gradients
    np.testing.assert_allclose(layer.weight.grad.numpy()[:, 0], rows.sum(axis=0), atol=1e-6)
    np.testing.assert_allclose(table.weight.grad.numpy()[3], 2 * weight.sum(axis=1), atol=1e-5)
    paddle.optimizer.SGD(0.1, [layer.weight, table.weight]).step()
    assert not model(IDS).equal_all(before)
    assert_close(model(IDS), rebuilt(model)(IDS), atol=0)


def test_a_gradient_passes_through_a_frozen_layer(model):
    x = paddle.ones([1, 24])
    x.stop_gradient = False
    out = up_proj(model)(x)[0]
    model(IDS)  # which must leave the weight to the graph that holds it
    out.sum().backward()
    np.testing.assert_allclose(x.grad[0].numpy(), up_proj(model).weight.sum(1).numpy(), atol=1e-5)


def test_a_layer_takes_any_leading_dimensions(model):
    layer, x = up_proj(model), paddle.randn([2, 3, 24])
    assert_close(layer(x)[0], layer(x.reshape([6, 24]))[0].reshape([2, 3, -1]), atol=0)
    assert_close(layer(x[0, 0])[0], layer(x[0])[0][0], atol=0)
    assert list(model.embedding.word_embeddings(IDS).shape) == [2, 5, 24]


def test_casting_and_back(model):
    before = model(IDS)
    model.to(dtype="bfloat16")
    assert up_proj(model).weight.dtype == paddle.bfloat16
    model.to(dtype="float32")
    assert_close(model(IDS), before, atol=0)


@pytest.mark.filterwarnings("ignore:amp_guard")
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("build", [tiny.gpt, tiny.llama, tiny.hybrid])
def test_auto_cast_changes_nothing(build, level, monkeypatch):
    """Paddle ignores auto_cast on the CPU, so here the products obey it as a GPU's would."""
    tracer, levels = paddle.base.framework._dygraph_tracer(), paddle.base.core.AmpLevel

    def obeying(product):
        def multiply(*args, **options):
            result = product(*args, **options)
            return result if tracer._amp_level == levels.O0 else result.astype("bfloat16")

        return multiply

    def results():
        packed = run_packed(model, IDS.tolist())
        return packed, model(IDS).numpy(), model(IDS, None, mask).numpy()

    model, mask = build(), paddle.to_tensor([True] + [False] * 4).reshape([1, 1, 1, 5])
    expected = results()
    monkeypatch.setattr(paddle, "matmul", obeying(paddle.matmul))
    monkeypatch.setattr(_layers, "linear", obeying(_layers.linear))
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        tracer._amp_level, tracer._amp_dtype = getattr(levels, level), "bfloat16"
        np.testing.assert_equal(results(), expected)
        assert tracer._amp_level == getattr(levels, level)
