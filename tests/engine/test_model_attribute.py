"""`llm.model`: reading it changes nothing, and changing it counts from the next call."""

import copy
from dataclasses import replace

import paddle
import pytest
from paddle import nn

from fastdeploy import LLM
from fastdeploy.models import MambaModel, load_pretrained, mamba_stack_spec
from tests.engine.test_cache import EXACT, IDS
from tests.engine.test_generate import LONG, tokens
from tests.models import tiny
from tests.models.test_parameters import CHANGES, up_proj


def by_its_layers(model, prompt, count=3):
    """Greedy tokens, from whole forward passes."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(model(paddle.to_tensor([ids]))[0, -1].argmax().item())
    return ids[len(prompt) :]


def greedy(llm, prompt):
    return tokens(llm.generate(prompt, replace(LONG, temperature=0, max_tokens=3)))[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.parameters(),
        lambda model: model.eval(),
        lambda model: model.state_dict(),
        lambda model: model(paddle.to_tensor([[1]])),
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: up_proj(model).weight[2:4],
        lambda model: model.decoder.layers,
    ],
    ids=range(7),
)
def test_reading_keeps_the_cache_and_the_fast_path(llm, read):
    expected, fixed = llm.generate(IDS, EXACT), llm._weights.current()
    held = [read(llm.model)]
    for _ in "held", "dropped":
        (result,) = llm.generate(IDS, EXACT)
        assert [result] == expected and result.num_cached_tokens == 64
        assert llm._weights.current() is fixed
        held.clear()
    assert not any(each._is_initialized() for each in llm._weights._mirror._layers.parameters())


def test_what_was_set_on_the_layers_outlasts_their_memory(llm):
    before = up_proj(llm.model).weight.numpy()
    llm.model.eval()
    llm.model.note, up_proj(llm.model).weight.stop_gradient = "mine", False
    llm.generate("a")
    assert (llm.model.training, llm.model.note) == (False, "mine")
    assert not up_proj(llm.model).weight.stop_gradient
    assert (up_proj(llm.model).weight.numpy() == before).all()


MORE_CHANGES = {
    "a setting": lambda m: setattr(m.decoder.layers[0].self_attention, "scale", 3.0),
    "a new bias": lambda m: setattr(up_proj(m), "bias", m.create_parameter([80])),
    "a layer dropped": lambda m: setattr(m.decoder, "layers", m.decoder.layers[:1]),
    "a layer used twice": lambda m: m.decoder.layers.append(m.decoder.layers[0]),
    "an item": lambda m: m.embedding.word_embeddings.weight.__setitem__((IDS[0], 3), 0.1),
}


@pytest.mark.parametrize("change", CHANGES | MORE_CHANGES)
def test_a_change_counts_and_old_blocks_are_not_reused(llm, change):
    before = llm.generate(IDS, EXACT)
    (CHANGES | MORE_CHANGES)[change](llm.model)
    (after,) = llm.generate(IDS, EXACT)
    assert [after] != before and after.num_cached_tokens == 0 and llm._weights.current().is_fixed
    ids = paddle.to_tensor([IDS + after.outputs.token_ids])
    losses = llm.model(ids[:, :-1], labels=ids[:, 1:])[0, len(IDS) - 1 :]
    assert (-losses).tolist() == [each.logprob for each in after.outputs.logprobs]


@pytest.mark.parametrize(
    "keep",
    [lambda w: w, lambda w: w.detach(), lambda w: w[2:5], lambda w: w.reshape([-1])],
    ids=["itself", "detached", "a slice", "reshaped"],
)
def test_a_weight_that_someone_kept_stays_live(llm, keep):
    kept, engine = keep(up_proj(llm.model).weight), llm.engine()
    for _ in range(2):
        before = llm.generate(IDS, EXACT)
        kept.scale_(2)
        engine.add_request(IDS, replace(EXACT, max_tokens=1))
        assert engine.step()[0].result.outputs.logprobs != before[0].outputs.logprobs[:1]
        assert llm.generate(IDS, EXACT) != before


def doubling(forward):
    return lambda *arguments: (forward(*arguments)[0] * 2, None)


def subclass(layer, _):
    layer.__class__ = type("Mine", (type(layer),), {"forward": doubling(type(layer).forward)})


def patch_the_class(layer, monkeypatch):
    monkeypatch.setattr(type(layer), "forward", doubling(type(layer).forward))


@pytest.mark.parametrize(
    "patch",
    [
        subclass,
        patch_the_class,
        lambda layer, _: setattr(layer, "forward", doubling(layer.forward)),
        lambda layer, _: layer.register_forward_post_hook(lambda _, __, out: (out[0] * 2, None)),
    ],
    ids=["a subclass", "the class", "the instance", "a hook"],
)
def test_code_of_the_users_runs_at_any_length(llm, patch, monkeypatch):
    prompts, doubled = [IDS[:2], IDS], copy.deepcopy(llm)
    llm.generate(prompts, EXACT)
    for layer, other in zip(llm.model.decoder.layers, doubled.model.decoder.layers, strict=True):
        other.mlp.down_proj.weight.scale_(2)
        if patch is not patch_the_class or layer.layer_number == 1:
            patch(layer.mlp, monkeypatch)
    results = llm.generate(prompts, EXACT) + llm.generate(prompts, EXACT)
    monkeypatch.undo()
    assert results == doubled.generate(prompts, EXACT) * 2
    assert not any(result.num_cached_tokens for result in results)


def test_another_model_brings_its_own_limits(llm):
    llm.generate(IDS, EXACT)
    llm.model = other = tiny.hybrid()
    assert llm.model is other and greedy(llm, [1, 2]) == by_its_layers(other, [1, 2])
    with pytest.raises(ValueError, match="context of 16"):
        llm.generate([1] * 16)
    with pytest.raises(ValueError, match="must be from 0 to 99, got 100"):
        llm.generate([100])
    with pytest.raises(TypeError, match="must be a GPTModel or a MambaModel, got Linear"):
        llm.model = nn.Linear(1, 1)


def test_a_model_of_the_users_own(llm, folder_of):
    own = LLM(load_pretrained(folder_of("llama")), tokenizer=folder_of("llama"))
    assert own.generate("hello", EXACT) == llm.generate("hello", EXACT)

    bare = LLM(model := tiny.gpt())
    assert greedy(bare, [1, 2]) == by_its_layers(model, [1, 2])
    with pytest.raises(ValueError, match=r"no tokenizer"):
        bare.generate("a")
    with pytest.raises(ValueError, match="this model has its own"):
        LLM(model, framework="numpy")
    with pytest.raises(ValueError, match="needs a whole model"):
        LLM(tiny.gpt(post_process=False))


def test_a_branch_of_the_users_own():
    class Halved(mamba_stack_spec["-"]):
        def forward(self, x, step):
            return super().forward(x, step)[0] / 2, None

    spec = {**mamba_stack_spec, "-": Halved}
    model = MambaModel(tiny.hybrid().config, spec, 100, 16, hybrid_override_pattern="M*-M")
    assert isinstance(tiny.scrambled(model).decoder.layers[2].mlp, Halved)
    assert greedy(LLM(model), [1, 2]) == by_its_layers(model, [1, 2])
