"""Small random models built from configs."""

import numpy as np
import paddle

from fastdeploy.models import GPTModel, MambaModel, TransformerConfig, mamba_stack_spec

VOCAB = 100


def gpt(num_layers=2, **options):
    return scrambled(GPTModel(TransformerConfig(num_layers, 12, 4), VOCAB, 16, **options))


def llama(num_layers=2, **options):
    config = TransformerConfig(
        num_layers,
        24,
        6,
        num_query_groups=2,
        ffn_hidden_size=40,
        normalization="RMSNorm",
        activation_func="silu",
        gated_linear_unit=True,
        add_bias_linear=False,
    )
    return scrambled(GPTModel(config, VOCAB, 16, position_embedding_type="rope", **options))


def hybrid(pattern="M*-M", **options):
    config = TransformerConfig(
        len(pattern), 16, 2, mamba_head_dim=8, mamba_num_groups=2, mamba_state_dim=6
    )
    return scrambled(
        MambaModel(config, mamba_stack_spec, VOCAB, 16, hybrid_override_pattern=pattern, **options)
    )


def scrambled(model):
    """Fresh models have zero biases, unit norms and tiny weights, which would hide faults."""
    rng = np.random.default_rng(0)
    for name, value in model.named_parameters():
        mean = 1 if name.endswith("norm.weight") else 0
        value.set_value(rng.normal(mean, 0.3, list(value.shape)).astype("float32"))
    return model


def random_ids(batch, length, seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).integers(0, VOCAB, (batch, length)))


def assert_close(actual, expected, atol=2e-5):
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=0, atol=atol)
