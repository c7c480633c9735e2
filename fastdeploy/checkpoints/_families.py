"""Each of transformers' architectures as data: its options, and the names of its tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ._experts import ErnieExperts, QwenExperts
from ._family import (
    ATTENTION,
    DELTA_NET,
    MIXER,
    MLP,
    MOE,
    Family,
    activation_named,
    expert_modules,
    like_llama,
    mixer_modules,
    qkv_modules,
    vocabulary,
)
from ._hybrids import DeltaLayers, FalconMixers, GraniteLayers
from ._options import (
    Choice,
    Echo,
    HybridPattern,
    Nullable,
    OnlyMixers,
    Option,
    Power,
    Rule,
    Size,
    given,
)
from ._positions import LayersWithoutRotation, Rotation, TwoRotations, Windows, all_but_each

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
        *vocabulary(50257, is_tied=True),
        Size("num_layers", "n_layer", 12),
        Size("hidden_size", "n_embd", 768),
        Size("num_attention_heads", "n_head", 12),
        Option("max_sequence_length", "n_positions", 1024),
        Option("ffn_hidden_size", "n_inner"),
        Option("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
        activation_named("activation_function", "gelu_new"),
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
    tokenizer_class="GPT2Tokenizer",
)

_ATTENTION_BIAS = Option("add_attention_bias", "attention_bias", False)
_MLP_BIAS = Option("add_bias_linear", "mlp_bias", False)
_TIME_STEP_LIMIT = Option("mamba_dt_limit", "time_step_limit", (0.0, math.inf), tuple)
_NO_WINDOW = {"sliding_window": (None,)}
_ONLY_SILU = {"hidden_act": ("silu", "swish")}
_DEPTHWISE = {f"{branch}.conv1d.weight": 1 for branch in (MIXER, DELTA_NET)}


_LLAMA = like_llama(
    "LlamaForCausalLM",
    _ATTENTION_BIAS,
    _MLP_BIAS,
    Rotation(length=2048),
    supported={"rope_interleaved": (False,), **_NO_WINDOW},
)

_ERNIE = like_llama(
    "Ernie4_5ForCausalLM",
    Option("add_bias_linear", "use_bias", False),
    Rotation(length=131072, base=500000),
    vocab=103424, is_tied=True, layers=18, width=1024, mlp=3072,
    heads=16, kv_heads=2, head_dim=128, eps=1e-5,
    fixed={"rotary_interleaved": True},
    supported=_NO_WINDOW,
    imposes_tokenizer=True,
)  # fmt: skip

_QWEN_POSITIONS = (
    Rotation(length=32768),
    Windows(
        4096, lambda c, index: index >= given(c, "max_window_layers", 28), "use_sliding_window"
    ),
)
_QWEN2 = like_llama(
    "Qwen2ForCausalLM",
    *_QWEN_POSITIONS,
    vocab=151936, mlp=22016, kv_heads=32,
    fixed={"add_qkv_bias": True},
    tokenizer_class="Qwen2Tokenizer",
    imposes_tokenizer=True,
)  # fmt: skip

_QWEN3 = like_llama(
    "Qwen3ForCausalLM",
    _ATTENTION_BIAS,
    *_QWEN_POSITIONS,
    vocab=151936, mlp=22016, kv_heads=32, head_dim=128,
    fixed={"qk_layernorm": True},
    tokenizer_class="Qwen2Tokenizer",
)  # fmt: skip

_MISTRAL = like_llama(
    "MistralForCausalLM",
    Rotation(length=131072),
    Windows(4096),
    mlp=14336, kv_heads=8,
    imposes_tokenizer=True,
)  # fmt: skip


def _gemma(architecture: str, *options: Rule, vocab: int, qk_layernorm: bool) -> Family:
    return like_llama(
        architecture,
        _ATTENTION_BIAS,
        Power("softmax_scale", "query_pre_attn_scalar", 256, -0.5),
        Power("embedding_multiplier", "hidden_size", 2304, 0.5, is_written=False),
        *options,
        vocab=vocab, is_tied=True, layers=26, width=2304, mlp=9216,
        heads=8, kv_heads=4, head_dim=256,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        modules={
            f"{ATTENTION}.output_norm": "layers.{}.post_attention_layernorm",
            f"{MLP}.input_norm": "layers.{}.pre_feedforward_layernorm",
            f"{MLP}.output_norm": "layers.{}.post_feedforward_layernorm",
        },
        fixed={
            "layernorm_zero_centered_gamma": True,
            "post_branch_norm": True,
            "qk_layernorm": qk_layernorm,
        },
        supported={"use_bidirectional_attention": (False,)},
        tokenizer_class="GemmaTokenizer",
    )  # fmt: skip


_GEMMA2 = _gemma(
    "Gemma2ForCausalLM",
    Rotation(length=8192),
    Windows(4096, lambda config, index: index % 2 == 0),
    Nullable("attn_logit_softcapping", "attn_logit_softcapping", 50.0),
    Nullable("final_logit_softcapping", "final_logit_softcapping", 30.0),
    vocab=256000,
    qk_layernorm=False,
)

_GEMMA3 = _gemma(
    "Gemma3ForCausalLM",
    TwoRotations(Rotation(length=131072, base=1e6), windowed_base=1e4),
    Windows(4096, all_but_each("sliding_window_pattern", 6)),
    Option("final_logit_softcapping", "final_logit_softcapping"),
    vocab=262208,
    qk_layernorm=True,
)

_PHI3 = like_llama(
    "Phi3ForCausalLM",
    Rotation(
        length=4096, original_length=4096, partial=1.0,
        kinds={"su": "longrope", "yarn": "longrope"},
    ),
    Windows(None, reads_types=False),
    vocab=32064, width=3072, mlp=8192, eps=1e-5,
    modules={
        f"{ATTENTION}.qkv_proj": "layers.{}.self_attn.qkv_proj",
        f"{MLP}.up_proj": "layers.{}.mlp.gate_up_proj",
    },
    imposes_tokenizer=True,
)  # fmt: skip

_SMOLLM3 = like_llama(
    "SmolLM3ForCausalLM",
    _ATTENTION_BIAS,
    _MLP_BIAS,
    Rotation(length=32768, base=2e6),
    LayersWithoutRotation(),
    Windows(None, lambda c, i: c.get("use_sliding_window") and i in LayersWithoutRotation.of(c)),
    vocab=128256, is_tied=True, layers=36, width=2048, heads=16, kv_heads=4,
)  # fmt: skip

_GRANITE_OPTIONS = (
    _ATTENTION_BIAS,
    Rotation(length=2048),
    Option("embedding_multiplier", "embedding_multiplier", 1.0),
    Option("residual_multiplier", "residual_multiplier", 1.0),
    Option("softmax_scale", "attention_multiplier", 1.0),
    Power("logits_multiplier", "logits_scaling", 1.0, -1),
)
_GRANITE = like_llama(
    "GraniteForCausalLM", *_GRANITE_OPTIONS, _MLP_BIAS, supported=_NO_WINDOW, imposes_tokenizer=True
)

_MAMBA_OPTIONS = (
    Option("mamba_num_groups", "mamba_n_groups", 1),
    Option("mamba_state_dim", "mamba_d_state", 256),
    Option("mamba_conv_width", "mamba_d_conv", 4),
    Option("mamba_conv_bias", "mamba_conv_bias", True),
    Option("mamba_proj_bias", "mamba_proj_bias", False),
    _TIME_STEP_LIMIT,
)
_GRANITE_HYBRID = like_llama(
    "GraniteMoeHybridForCausalLM",
    *_GRANITE_OPTIONS,
    Size("ffn_hidden_size", "shared_intermediate_size", 1024),
    Option("moe_router_topk", "num_experts_per_tok", 2),
    *_MAMBA_OPTIONS,
    GraniteLayers(),
    modules={
        **mixer_modules("mamba", norm="input_layernorm"),
        f"{MLP}.up_proj": "layers.{}.shared_mlp.input_linear",
        f"{MLP}.down_proj": "layers.{}.shared_mlp.output_linear",
        f"{MOE}.input_norm": "layers.{}.post_attention_layernorm",
        f"{MOE}.router": "layers.{}.block_sparse_moe.router.layer",
        f"{MOE}.gate_up": "layers.{}.block_sparse_moe.input_linear",
        f"{MOE}.down": "layers.{}.block_sparse_moe.output_linear",
        f"{MOE}.shared_up": "layers.{}.shared_mlp.input_linear",
        f"{MOE}.shared_down": "layers.{}.shared_mlp.output_linear",
    },
    supported={**_ONLY_SILU, **_NO_WINDOW},
    aliases={"layer_types": "layers_block_type"},
    unit_axes=_DEPTHWISE,
    imposes_tokenizer=True,
)

_FALCON_H1 = like_llama(
    "FalconH1ForCausalLM",
    _ATTENTION_BIAS,
    _MLP_BIAS,
    Rotation(length=8192),
    *_MAMBA_OPTIONS,
    FalconMixers(),
    Option("embedding_multiplier", "embedding_multiplier", 1.0),
    Option("logits_multiplier", "lm_head_multiplier", 1.0),
    Option("attention_in_multiplier", "attention_in_multiplier", 1.0),
    Option("key_multiplier", "key_multiplier", 1.0),
    Option("attention_out_multiplier", "attention_out_multiplier", 1.0),
    Option("mlp_multipliers", "mlp_multipliers", [1.0] * 2, tuple),
    Option("mamba_in_multiplier", "ssm_in_multiplier", 1.0),
    Option("mamba_multipliers", "ssm_multipliers", [1.0] * 5, tuple),
    Option("mamba_out_multiplier", "ssm_out_multiplier", 1.0),
    vocab=128000, mlp=14336, kv_heads=8, eps=1e-5,
    modules={
        **mixer_modules("mamba", norm="input_layernorm"),
        f"{MLP}.input_norm": "layers.{}.pre_ff_layernorm",
        f"{MLP}.up_proj": ("layers.{}.feed_forward.gate_proj", "layers.{}.feed_forward.up_proj"),
        f"{MLP}.down_proj": "layers.{}.feed_forward.down_proj",
        "decoder.final_norm": "final_layernorm",
    },
    fixed={"mamba_beside_attention": True},
    supported={**_ONLY_SILU, "mamba_use_mlp": (True,), **_NO_WINDOW},
    unit_axes=_DEPTHWISE,
)  # fmt: skip

_ERNIE_MOE = like_llama(
    "Ernie4_5_MoeForCausalLM",
    Rotation(length=131072, base=500000),
    Size("num_moe_experts", "moe_num_experts", 64),
    Size("moe_router_topk", "moe_k", 6),
    Size("moe_ffn_hidden_size", "moe_intermediate_size", 1536),
    ErnieExperts(),
    vocab=103424, is_tied=True, layers=28, width=2560, mlp=12288, heads=20, kv_heads=4, eps=1e-5,
    modules=expert_modules("mlp", "gate_proj", "up_proj", "down_proj"),
    fixed={
        "rotary_interleaved": True,
        "moe_router_enable_expert_bias": True,
        "moe_router_in_fp32": True,
    },
    supported={"use_bias": (False,), "moe_norm_min": (1e-12,), **_NO_WINDOW},
    aliases={"moe_num_experts": "num_experts", "moe_k": "num_experts_per_tok"},
    unit_axes={f"{MOE}.e_score_correction_bias": 0},
    imposes_tokenizer=True,
)  # fmt: skip

_QWEN3_MOE = like_llama(
    "Qwen3MoeForCausalLM",
    _ATTENTION_BIAS,
    Rotation(length=32768),
    Windows(4096, switch="use_sliding_window", reads_types=False),
    Size("num_moe_experts", "num_experts", 128),
    Size("moe_router_topk", "num_experts_per_tok", 8),
    Size("moe_ffn_hidden_size", "moe_intermediate_size", 768),
    Option("moe_renormalize", "norm_topk_prob", False),
    QwenExperts(),
    vocab=151936, layers=24, width=2048, mlp=6144, kv_heads=4,
    modules=expert_modules("mlp", "gate_proj", "up_proj", "down_proj"),
    fixed={"qk_layernorm": True},
    aliases={"num_experts": "num_local_experts"},
    tokenizer_class="Qwen2Tokenizer",
)  # fmt: skip


def _qwen_hybrid(
    architecture: str,
    *options: Rule,
    inputs: str,
    interleaves_inputs: bool,
    modules: Mapping[str, str | tuple[str, ...]] | None = None,
    **others: Any,
) -> Family:
    """`inputs` ends the name of the projection that holds each of q, k, v, z, beta and dt."""
    linear, attention = "layers.{}.linear_attn", qkv_modules("layers.{}.self_attn")
    projections = tuple(f"{linear}.in_proj_{name}" for name in inputs.split())
    return like_llama(
        architecture,
        _ATTENTION_BIAS,
        Rotation(length=32768, partial=0.25),
        DeltaLayers(),
        Size("linear_num_key_heads", "linear_num_key_heads", 16),
        Size("linear_num_value_heads", "linear_num_value_heads", 32),
        Size("linear_key_head_dim", "linear_key_head_dim", 128),
        Size("linear_value_head_dim", "linear_value_head_dim", 128),
        Size("linear_conv_kernel_dim", "linear_conv_kernel_dim", 4),
        *options,
        heads=16, head_dim=256,
        modules={
            **mixer_modules("linear_attn", norm="input_layernorm", ours=DELTA_NET),
            f"{DELTA_NET}.in_proj": projections[:4],
            f"{DELTA_NET}.rates_proj": projections[4:],
            f"{ATTENTION}.qkv_proj": (*attention, attention[0]),  # the gates are with the queries
            **(modules or {}),
        },
        interleaved=(attention[0], *(projections if interleaves_inputs else ())),
        unit_axes=_DEPTHWISE,
        fixed={
            "layernorm_zero_centered_gamma": True,
            "qk_layernorm": True,
            "attention_output_gate": True,
            "moe_shared_expert_gate": True,
        },
        supported={**_ONLY_SILU, "attn_output_gate": (True,), "use_sliding_window": (False,)},
        **others,
    )  # fmt: skip


_QWEN3_NEXT = _qwen_hybrid(
    "Qwen3NextForCausalLM",
    Size("num_moe_experts", "num_experts", 512),
    Size("moe_router_topk", "num_experts_per_tok", 10),
    Size("moe_ffn_hidden_size", "moe_intermediate_size", 512),
    Size("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", 512),
    Option("moe_renormalize", "norm_topk_prob", True),
    QwenExperts(),
    vocab=151936, layers=48, width=2048, mlp=5632, kv_heads=2,
    inputs="qkvz qkvz qkvz qkvz ba ba", interleaves_inputs=True,
    modules=expert_modules("mlp", "gate_proj", "up_proj", "down_proj", shared="shared_expert"),
    tokenizer_class="Qwen2Tokenizer",
)  # fmt: skip

_QWEN3_5 = _qwen_hybrid(
    "Qwen3_5ForCausalLM",
    vocab=248320, mlp=12288, kv_heads=4,
    inputs="qkv qkv qkv z b a", interleaves_inputs=False,
    tokenizer_class="Qwen3_5Tokenizer",
    imposes_tokenizer=True,
)  # fmt: skip

_MIXTRAL = like_llama(
    "MixtralForCausalLM",
    Rotation(length=131072, base=1e6),
    Windows(None, reads_types=False),
    Size("num_moe_experts", "num_local_experts", 8),
    Size("moe_router_topk", "num_experts_per_tok", 2),
    mlp=14336, kv_heads=8, eps=1e-5,
    modules=expert_modules("block_sparse_moe", "w1", "w3", "w2"),
    aliases={"num_local_experts": "num_experts"},
    imposes_tokenizer=True,
)  # fmt: skip

# Mamba2 and NemotronH call every branch a mixer.
_HYBRID_MODULES: dict[str, str | tuple[str, ...]] = {
    "embedding.word_embeddings": "embeddings",
    **mixer_modules("mixer", norm="norm"),
    "decoder.layers.{}.self_attention.input_norm": "layers.{}.norm",
    "decoder.layers.{}.self_attention.qkv_proj": qkv_modules("layers.{}.mixer"),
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
    _TIME_STEP_LIMIT,
]

_NEMOTRON_H = Family(
    "NemotronHForCausalLM",
    "backbone.",
    _HYBRID_MODULES,
    options=[
        *vocabulary(131072),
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
        activation_named("mlp_hidden_act", "relu2"),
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
    unit_axes=_DEPTHWISE,
)

_MAMBA2 = Family(
    "Mamba2ForCausalLM",
    "backbone.",
    _HYBRID_MODULES,
    options=[
        *vocabulary(32768),
        *_MIXER_OPTIONS,
        Size("num_layers", "num_hidden_layers", 64),
        OnlyMixers(),
        Size("mamba_num_heads", "num_heads", 128),
        Option("mamba_head_dim", "head_dim", 64),
        Option("mamba_state_dim", "state_size", 128),
        Option("fp32_residual_connection", "residual_in_fp32", True),
    ],
    # A Mamba state has no length, so this bounds only how long a request may run.
    fixed={"normalization": "RMSNorm", "max_sequence_length": 2**20},
    supported={**_ONLY_SILU, "rms_norm": (True,)},
    unit_axes=_DEPTHWISE,
    tokenizer_class="GPTNeoXTokenizer",
)

# By `model_type`. A model that several could hold is saved as the first.
FAMILIES = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "ernie4_5": _ERNIE,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, architecture="MinistralForCausalLM"),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "phi3": _PHI3,
    "smollm3": _SMOLLM3,
    "granite": _GRANITE,
    "ernie4_5_moe": _ERNIE_MOE,
    "qwen3_moe": _QWEN3_MOE,
    "mixtral": _MIXTRAL,
    "granitemoehybrid": _GRANITE_HYBRID,
    "falcon_h1": _FALCON_H1,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _QWEN3_NEXT,
    "nemotron_h": _NEMOTRON_H,
    "mamba2": _MAMBA2,
}
# Of checkpoints that also have a vision tower.
TEXT_MODELS = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
