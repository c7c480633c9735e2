"""Each of transformers' architectures as data: its options, and the names of its tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._options import (
    Choice,
    Echo,
    HybridPattern,
    Nullable,
    OnlyMixers,
    Option,
    RotaryPositions,
    Rule,
    Size,
)


@dataclass(frozen=True)
class Family:
    """
    Attributes:
        architecture, prefix: transformers' class, and what it puts before its tensors' names.
        modules: From our modules to theirs, with {} for a layer's index. Several of theirs are
            joined along the outputs.
        fixed: Fields that its configs have no option for.
        supported: The values that we implement of each other option that changes the results.
        aliases: A second name of an option, which wins where it is given.
    """

    architecture: str
    prefix: str
    modules: Mapping[str, str | tuple[str, ...]]
    options: Sequence[Rule]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    supported: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    stores_in_by_out: bool = False


def _activation(name: str, default: str) -> Choice:
    tanh_forms = dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
    others = {"relu": "relu", "relu2": "squared_relu", "silu": "silu", "swish": "silu"}
    return Choice("activation_func", name, default, {"gelu": "gelu", **tanh_forms, **others})


def _vocabulary(size: int, is_tied: bool = False) -> list[Rule]:
    return [
        Size("vocab_size", "vocab_size", size),
        Option("share_embeddings_and_output_weights", "tie_word_embeddings", is_tied),
    ]


def _qkv(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.{part}_proj" for part in "qkv")


_GPT2 = Family(
    "GPT2LMHeadModel",
    "transformer.",
    modules={
        "embedding.word_embeddings": "wte",
        "embedding.position_embeddings": "wpe",
        "decoder.layers.{}.self_attention.input_norm": "h.{}.ln_1",
        "decoder.layers.{}.self_attention.qkv_proj": "h.{}.attn.c_attn",
        "decoder.layers.{}.self_attention.out_proj": "h.{}.attn.c_proj",
        "decoder.layers.{}.mlp.input_norm": "h.{}.ln_2",
        "decoder.layers.{}.mlp.up_proj": "h.{}.mlp.c_fc",
        "decoder.layers.{}.mlp.down_proj": "h.{}.mlp.c_proj",
        "decoder.final_norm": "ln_f",
    },
    options=[
        *_vocabulary(50257, is_tied=True),
        Size("num_layers", "n_layer", 12),
        Size("hidden_size", "n_embd", 768),
        Size("num_attention_heads", "n_head", 12),
        Option("max_sequence_length", "n_positions", 1024),
        Option("ffn_hidden_size", "n_inner"),
        Option("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
        _activation("activation_function", "gelu_new"),
        Choice("softmax_scale", "scale_attn_weights", True, {True: None, False: 1.0}),
    ],
    fixed={"position_embedding_type": "learned_absolute"},
    supported={
        "add_cross_attention": (False,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "pruned_heads": ({},),
    },
    aliases={
        "n_layer": "num_hidden_layers",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
    },
    stores_in_by_out=True,
)

_LLAMA = Family(
    "LlamaForCausalLM",
    "model.",
    modules={
        "embedding.word_embeddings": "embed_tokens",
        "decoder.layers.{}.self_attention.input_norm": "layers.{}.input_layernorm",
        "decoder.layers.{}.self_attention.qkv_proj": _qkv("layers.{}.self_attn"),
        "decoder.layers.{}.self_attention.out_proj": "layers.{}.self_attn.o_proj",
        "decoder.layers.{}.mlp.input_norm": "layers.{}.post_attention_layernorm",
        "decoder.layers.{}.mlp.up_proj": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "decoder.layers.{}.mlp.down_proj": "layers.{}.mlp.down_proj",
        "decoder.final_norm": "norm",
    },
    options=[
        *_vocabulary(32000),
        Size("num_layers", "num_hidden_layers", 32),
        Size("hidden_size", "hidden_size", 4096),
        Size("num_attention_heads", "num_attention_heads", 32),
        Size("ffn_hidden_size", "intermediate_size", 11008),
        Option("num_query_groups", "num_key_value_heads"),
        Option("kv_channels", "head_dim"),
        Option("layernorm_epsilon", "rms_norm_eps", 1e-6),
        Option("add_bias_linear", "mlp_bias", False),
        Option("add_attention_bias", "attention_bias", False),
        _activation("hidden_act", "silu"),
        RotaryPositions(default_length=2048),
    ],
    fixed={"gated_linear_unit": True, "normalization": "RMSNorm"},
    supported={
        "rope_interleaved": (False,),
        "partial_rotary_factor": (1,),
        "sliding_window": (None,),
    },
)

# Mamba2 and NemotronH call every branch a mixer.
_HYBRID_MODULES: dict[str, str | tuple[str, ...]] = {
    "embedding.word_embeddings": "embeddings",
    "decoder.layers.{}.mixer": "layers.{}.mixer",
    "decoder.layers.{}.mixer.input_norm": "layers.{}.norm",
    "decoder.layers.{}.mixer.in_proj": "layers.{}.mixer.in_proj",
    "decoder.layers.{}.mixer.conv1d": "layers.{}.mixer.conv1d",
    "decoder.layers.{}.mixer.norm": "layers.{}.mixer.norm",
    "decoder.layers.{}.mixer.out_proj": "layers.{}.mixer.out_proj",
    "decoder.layers.{}.self_attention.input_norm": "layers.{}.norm",
    "decoder.layers.{}.self_attention.qkv_proj": _qkv("layers.{}.mixer"),
    "decoder.layers.{}.self_attention.out_proj": "layers.{}.mixer.o_proj",
    "decoder.layers.{}.mlp.input_norm": "layers.{}.norm",
    "decoder.layers.{}.mlp.up_proj": "layers.{}.mixer.up_proj",
    "decoder.layers.{}.mlp.down_proj": "layers.{}.mixer.down_proj",
    "decoder.final_norm": "norm_f",
}
_MIXER_OPTIONS = [
    Size("hidden_size", "hidden_size", 4096),
    Option("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
    Option("mamba_num_groups", "n_groups", 8),
    Option("mamba_conv_width", "conv_kernel", 4),
    Option("mamba_conv_bias", "use_conv_bias", True),
    Option("mamba_proj_bias", "use_bias", False),
    Option("mamba_dt_limit", "time_step_limit", (0.0, math.inf), tuple),
]

_NEMOTRON_H = Family(
    "NemotronHForCausalLM",
    "backbone.",
    _HYBRID_MODULES,
    options=[
        *_vocabulary(131072),
        *_MIXER_OPTIONS,
        HybridPattern(),
        Echo("mamba_proj_bias", counts="use_bias"),
        Size("num_attention_heads", "num_attention_heads", 32),
        Size("ffn_hidden_size", "intermediate_size", 21504),
        Size("mamba_num_heads", "mamba_num_heads", 128),
        Nullable("num_query_groups", "num_key_value_heads", 8),
        Option("max_sequence_length", "max_position_embeddings", 4096),
        Option("kv_channels", "attention_head_dim", 128),
        Option("add_bias_linear", "mlp_bias", False),
        Option("mamba_head_dim", "mamba_head_dim", 64),
        Option("mamba_state_dim", "ssm_state_size", 128),
        Option("fp32_residual_connection", "residual_in_fp32", False),
        _activation("mlp_hidden_act", "relu2"),
    ],
    fixed={"normalization": "RMSNorm", "add_attention_bias": False},
    supported={
        "mamba_hidden_act": ("silu", "swish"),
        "sliding_window": (None,),
        "attention_bias": (False,),
        "num_nextn_predict_layers": (0,),
    },
    aliases={
        "layers_block_type": "layer_types",
        "attention_head_dim": "head_dim",
        "n_groups": "mamba_n_groups",
        "conv_kernel": "mamba_d_conv",
        "use_conv_bias": "mamba_conv_bias",
        "time_step_limit": "mamba_dt_limit",
    },
)

_MAMBA2 = Family(
    "Mamba2ForCausalLM",
    "backbone.",
    _HYBRID_MODULES,
    options=[
        *_vocabulary(32768),
        *_MIXER_OPTIONS,
        OnlyMixers(default_layers=64),
        Size("mamba_num_heads", "num_heads", 128),
        Option("mamba_head_dim", "head_dim", 64),
        Option("mamba_state_dim", "state_size", 128),
        Option("fp32_residual_connection", "residual_in_fp32", True),
    ],
    # A Mamba state has no length, so this bounds only how long a request may run.
    fixed={"normalization": "RMSNorm", "max_sequence_length": 2**20},
    supported={"hidden_act": ("silu", "swish"), "rms_norm": (True,)},
)

# By `model_type`. A model that several could hold is saved as the first.
FAMILIES = {"gpt2": _GPT2, "llama": _LLAMA, "nemotron_h": _NEMOTRON_H, "mamba2": _MAMBA2}
