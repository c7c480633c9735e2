"""Small random models in transformers, which defines what a checkpoint means."""

import copy
import functools

import torch
import transformers

VOCAB = 260
_COMMON = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_CONFIGS = {
    "gpt2": {"n_layer": 2, "n_embd": 24, "n_head": 3, "n_positions": 96},
    "llama": {
        "num_hidden_layers": 2,
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 400,
    },
    "mamba2": {
        "num_hidden_layers": 2,
        "hidden_size": 24,
        "num_heads": 8,
        "head_dim": 6,
        "n_groups": 2,
        "state_size": 10,
        "chunk_size": 8,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*-M",
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "mamba_num_heads": 8,
        "mamba_head_dim": 6,
        "n_groups": 2,
        "ssm_state_size": 10,
        "chunk_size": 8,
        "use_mamba_kernels": False,
    },
}
KINDS = list(_CONFIGS)
# The other kinds drop a soft cap, and refuse odd sizes.
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
_LIKE_LLAMA = _CONFIGS["llama"] | {"num_hidden_layers": 4, "hidden_size": 42, "head_dim": 12}

transformers.logging.disable_progress_bar()
# When threads share PyTorch's first call of tanh, one can be off by 1e-4 (pytorch/pytorch#188792).
torch.set_num_threads(1)


def random_model(kind, **options):
    torch.manual_seed(0)
    options = copy.deepcopy(_COMMON | _CONFIGS.get(kind, _LIKE_LLAMA) | options)
    return scrambled(transformers.AutoConfig.for_model(kind, **options))


def scrambled(config, kind=transformers.AutoModelForCausalLM):
    model = kind.from_config(config, **PLAIN)
    model.eval().requires_grad_(False)
    # Fresh models have zero biases, unit norms and tiny weights, which would hide faults.
    for value in model.parameters():
        value += 0.2 * torch.randn_like(value)
    return model


shared_model = functools.cache(random_model)


def logits(model, ids):
    with torch.no_grad():
        return model(torch.as_tensor(ids), use_cache=False).logits.float().numpy()
