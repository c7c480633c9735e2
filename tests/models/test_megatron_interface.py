"""GPTModel and MambaModel, used as code written for Megatron uses them."""

import paddle
import pytest

from fastdeploy.models import (
    GPTModel,
    InferenceParams,
    MambaModel,
    TransformerConfig,
    mamba_stack_spec,
)
from fastdeploy.network import layer_pattern
from tests.models import tiny

HAS_GPU = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0


def small_gpt():
    config = TransformerConfig(
        num_layers=2, hidden_size=12, num_attention_heads=4, use_cpu_initialization=True
    )
    model = GPTModel(config=config, vocab_size=100, max_sequence_length=4)
    return model.cuda() if HAS_GPU else model


def small_hybrid():
    config = TransformerConfig(
        num_layers=3, hidden_size=256, num_attention_heads=4, use_cpu_initialization=True
    )
    model = MambaModel(
        config=config,
        mamba_stack_spec=mamba_stack_spec,
        vocab_size=100,
        max_sequence_length=4,
        hybrid_attention_ratio=0.3,
        hybrid_mlp_ratio=0.3,
    )
    return model.cuda() if HAS_GPU else model


both = pytest.mark.parametrize("build", [small_gpt, small_hybrid])


def counting(length, mask_batch=2):
    ids = paddle.arange(length).tile([2, 1])
    mask = paddle.ones([mask_batch, 1, length, length], "bool")
    return {"input_ids": ids, "position_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize(("build", "count"), [(small_gpt, 5040), (small_hybrid, 1774872)])
def test_size(build, count):
    model = build()
    assert sum(p.numel() for p in model.parameters()) == count
    assert (model.max_sequence_length, model.vocab_size) == (4, 100)
    numbers = [layer.layer_number for layer in model.decoder.layers]
    assert numbers == list(range(1, model.config.num_layers + 1))


@both
def test_set_input_tensor(build):
    model = build()
    keys, hidden = list(model.state_dict()), paddle.ones([4, 2, model.config.hidden_size])
    for given in hidden, [hidden]:
        model.set_input_tensor(given)
        assert model.decoder.input_tensor is hidden
    assert list(model.state_dict()) == keys
    with pytest.raises(ValueError, match="one tensor, got 2"):
        model.set_input_tensor([hidden, hidden])


@both
@pytest.mark.parametrize("mask_batch", [1, 2])
def test_an_all_ones_mask_gives_causal_attention(build, mask_batch):
    model, inputs = build(), counting(4, mask_batch)
    logits = model.forward(**inputs)
    assert list(logits.shape) == [2, 4, 100]
    assert logits.isfinite().all()
    tiny.assert_close(logits, model(inputs["input_ids"]), atol=0)


@both
def test_prefill_then_decode(build):
    model, params = build(), InferenceParams(max_batch_size=2, max_sequence_length=4)
    for offset, length in (0, 3), (3, 1):
        params.sequence_len_offset = offset
        logits = model.forward(**counting(length), inference_params=params)
        assert list(logits.shape) == [2, length, 100]
    assert list(params.key_value_memory_dict) == [1, 2]


@both
def test_save_and_load(build, tmp_path):
    saved, loaded, inputs = build(), build(), counting(4)
    assert not saved(**inputs).equal_all(loaded(**inputs))
    paddle.save(saved.state_dict_for_save_checkpoint(), str(tmp_path / "model.pdparams"))
    assert loaded.load_state_dict(paddle.load(str(tmp_path / "model.pdparams"))) == ([], [])
    assert saved(**inputs).equal_all(loaded(**inputs))


@both
def test_paddle_seed_fixes_the_weights(build):
    outputs = []
    for seed in 123, 123, 124:
        paddle.seed(seed)
        outputs.append(build()(**counting(4)))
    assert outputs[0].equal_all(outputs[1])
    assert not outputs[0].equal_all(outputs[2])


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_cuda_names_the_cause():
    with pytest.raises(RuntimeError, match=r"no GPU to use: .*CUDA"):
        small_gpt().cuda()


def test_mixer_initialization():
    paddle.seed(0)
    mixer = small_hybrid().decoder.layers[0].mixer
    step, decay = paddle.nn.functional.softplus(mixer.dt_bias), mixer.A_log.exp()
    assert 0.00099 < step.min() < step.max() < 0.101
    assert 1 <= decay.min() < decay.max() <= 16
    assert mixer.D.tolist() == [1] * 8
    assert 0.062 < mixer.in_proj.weight.abs().max() <= 1 / 16
    assert mixer.out_proj.weight.std().item() == pytest.approx(0.02 / 3**0.5, rel=0.02)


@pytest.mark.parametrize(
    ("layers", "attention", "mlp", "pattern"),
    [
        (3, 0.3, 0.3, "M*-"),
        (10, 0.2, 0, "MMM*MM*MMM"),
        (10, 0.25, 0, "MMM*MM*MMM"),
        (10, 0.3, 0.3, "M-*MM*-*M-"),
        (9, 0.33, 0.33, "M-*M*-M*-"),
        (2, 1, 0, "**"),
        (2, 0, 0, "MM"),
    ],
)
def test_allocation_by_ratio(layers, attention, mlp, pattern):
    config = TransformerConfig(layers, 8, mamba_head_dim=2, mamba_state_dim=2)
    model = MambaModel(
        config, mamba_stack_spec, 5, 4, hybrid_attention_ratio=attention, hybrid_mlp_ratio=mlp
    )
    assert model.hybrid_pattern == pattern
    built = [type(branch) for layer in model.decoder.layers for branch in layer.children()]
    assert built == [mamba_stack_spec[symbol] for symbol in pattern]


def test_allocation_loses_no_layer():
    for layers in range(1, 40):
        for attention in range(layers + 1):
            for mlp in range(layers - attention + 1):
                pattern = layer_pattern(layers, attention / layers, mlp / layers, None)
                assert (pattern.count("*"), pattern.count("-")) == (attention, mlp)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hybrid_attention_ratio": 0.5, "hybrid_mlp_ratio": 0.5}, "2 attention and 2 MLP"),
        ({"hybrid_attention_ratio": 0.7, "hybrid_mlp_ratio": 0.4}, "must be from 0 to 1, got 1.1"),
        ({"hybrid_mlp_ratio": -0.1}, "hybrid_mlp_ratio must be from 0 to 1"),
        ({"hybrid_override_pattern": "M*"}, "must be 3 of M"),
        ({"hybrid_override_pattern": "MXM"}, "got 'MXM'"),
        ({"hybrid_override_pattern": "M**", "hybrid_attention_ratio": 0.3}, "the 1 attention"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type must be one of"),
    ],
)
def test_bad_hybrid_options(options, message):
    with pytest.raises(ValueError, match=message):
        MambaModel(TransformerConfig(3, 256, 4), mamba_stack_spec, 100, 4, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_attention_heads": 5}, r"hidden_size \(12\) must be a multiple of num_attention"),
        ({"num_attention_heads": 4, "num_query_groups": 3}, r"of num_query_groups \(3\)"),
        ({"activation_func": "tanh"}, "activation_func must be one of"),
        ({"ffn_hidden_size": 0}, "ffn_hidden_size must be 1 or more"),
        ({"mamba_head_dim": 4}, r"mamba_num_heads \(6\) must be a multiple of mamba_num_groups"),
    ],
)
def test_bad_configs(options, message):
    with pytest.raises(ValueError, match=message):
        MambaModel(TransformerConfig(1, 12, **options), mamba_stack_spec, 100, 4)
