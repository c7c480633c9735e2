"""Each of transformers' architectures as data: its options, and the names of its tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ._experts import ErnieExperts, GraniteLayers, QwenExperts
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


@dataclass(frozen=True)
class Family:
    """
    Attributes:
        architecture, prefix: transformers' class, and what it puts before its tensors' names.
        modules: From our modules to theirs, with {} for a layer's index and {expert} for an
            expert's. Several of theirs are joined along the outputs.
        fixed: Fields that its configs have no option for.
        supported: The values that we implement of each other option that changes the results.
        aliases: A second name of an option, which wins where it is given.
        tokenizer_class: For a checkpoint that names none, or for all if `imposes_tokenizer`.
    """

    architecture: str
    prefix: str
    modules: Mapping[str, str | tuple[str, ...]]
    options: Sequence[Rule]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    supported: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    stores_in_by_out: bool = False
    tokenizer_class: str | None = None
    imposes_tokenizer: bool = False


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


def _mixer(name: str, norm: str) -> dict[str, str]:
    ours, theirs = "decoder.layers.{}.mixer", f"layers.{{}}.{name}"
    parts = "", ".in_proj", ".conv1d", ".norm", ".out_proj"
    return {f"{ours}.input_norm": f"layers.{{}}.{norm}"} | {ours + p: theirs + p for p in parts}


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
    tokenizer_class="GPT2Tokenizer",
)

_ATTENTION, _MLP, _MOE = (f"decoder.layers.{{}}.{key}" for key in ("self_attention", "mlp", "moe"))
_LLAMA_MODULES: Mapping[str, str | tuple[str, ...]] = {
    "embedding.word_embeddings": "embed_tokens",
    f"{_ATTENTION}.input_norm": "layers.{}.input_layernorm",
    f"{_ATTENTION}.qkv_proj": _qkv("layers.{}.self_attn"),
    f"{_ATTENTION}.q_norm": "layers.{}.self_attn.q_norm",
    f"{_ATTENTION}.k_norm": "layers.{}.self_attn.k_norm",
    f"{_ATTENTION}.out_proj": "layers.{}.self_attn.o_proj",
    f"{_MLP}.input_norm": "layers.{}.post_attention_layernorm",
    f"{_MLP}.up_proj": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    f"{_MLP}.down_proj": "layers.{}.mlp.down_proj",
    "decoder.final_norm": "norm",
}
_ATTENTION_BIAS = Option("add_attention_bias", "attention_bias", False)
_MLP_BIAS = Option("add_bias_linear", "mlp_bias", False)
_TIME_STEP_LIMIT = Option("mamba_dt_limit", "time_step_limit", (0.0, math.inf), tuple)
_NO_WINDOW = {"sliding_window": (None,)}


def _like_llama(
    architecture: str,
    *options: Rule,
    vocab: int = 32000,
    is_tied: bool = False,
    layers: int = 32,
    width: int = 4096,
    mlp: int = 11008,
    heads: int = 32,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    eps: float = 1e-6,
    activation: tuple[str, str] = ("hidden_act", "silu"),
    modules: Mapping[str, str | tuple[str, ...]] | None = None,
    fixed: Mapping[str, Any] | None = None,
    **others: Any,
) -> Family:
    """The sizes are transformers' defaults. `modules` and `fixed` add to Llama's."""
    common = [
        *_vocabulary(vocab, is_tied),
        Size("num_layers", "num_hidden_layers", layers),
        Size("hidden_size", "hidden_size", width),
        Size("num_attention_heads", "num_attention_heads", heads),
        Size("ffn_hidden_size", "intermediate_size", mlp),
        Nullable("num_query_groups", "num_key_value_heads", kv_heads),
        Nullable("kv_channels", "head_dim", head_dim),
        Option("layernorm_epsilon", "rms_norm_eps", eps),
        _activation(*activation),
    ]
    always = {"gated_linear_unit": True, "normalization": "RMSNorm", "add_bias_linear": False}
    all_modules, all_fixed = {**_LLAMA_MODULES, **(modules or {})}, {**always, **(fixed or {})}
    return Family(architecture, "model.", all_modules, [*common, *options], all_fixed, **others)


_LLAMA = _like_llama(
    "LlamaForCausalLM",
    _ATTENTION_BIAS,
    _MLP_BIAS,
    Rotation(length=2048),
    supported={"rope_interleaved": (False,), **_NO_WINDOW},
)

_ERNIE = _like_llama(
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
_QWEN2 = _like_llama(
    "Qwen2ForCausalLM",
    *_QWEN_POSITIONS,
    vocab=151936, mlp=22016, kv_heads=32,
    fixed={"add_qkv_bias": True},
    tokenizer_class="Qwen2Tokenizer",
    imposes_tokenizer=True,
)  # fmt: skip

_QWEN3 = _like_llama(
    "Qwen3ForCausalLM",
    _ATTENTION_BIAS,
    *_QWEN_POSITIONS,
    vocab=151936, mlp=22016, kv_heads=32, head_dim=128,
    fixed={"qk_layernorm": True},
    tokenizer_class="Qwen2Tokenizer",
)  # fmt: skip

_MISTRAL = _like_llama(
    "MistralForCausalLM",
    Rotation(length=131072),
    Windows(4096),
    mlp=14336, kv_heads=8,
    imposes_tokenizer=True,
)  # fmt: skip


def _gemma(architecture: str, *options: Rule, vocab: int, qk_layernorm: bool) -> Family:
    return _like_llama(
        architecture,
        _ATTENTION_BIAS,
        Power("softmax_scale", "query_pre_attn_scalar", 256, -0.5),
        Power("embedding_multiplier", "hidden_size", 2304, 0.5, is_written=False),
        *options,
        vocab=vocab, is_tied=True, layers=26, width=2304, mlp=9216,
        heads=8, kv_heads=4, head_dim=256,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        modules={
            f"{_ATTENTION}.output_norm": "layers.{}.post_attention_layernorm",
            f"{_MLP}.input_norm": "layers.{}.pre_feedforward_layernorm",
            f"{_MLP}.output_norm": "layers.{}.post_feedforward_layernorm",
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

_PHI3 = _like_llama(
    "Phi3ForCausalLM",
    Rotation(
        length=4096, original_length=4096, may_be_partial=True,
        kinds={"su": "longrope", "yarn": "longrope"},
    ),
    Windows(None, reads_types=False),
    vocab=32064, width=3072, mlp=8192, eps=1e-5,
    modules={
        f"{_ATTENTION}.qkv_proj": "layers.{}.self_attn.qkv_proj",
        f"{_MLP}.up_proj": "layers.{}.mlp.gate_up_proj",
    },
    imposes_tokenizer=True,
)  # fmt: skip

_SMOLLM3 = _like_llama(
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
_GRANITE = _like_llama(
    "GraniteForCausalLM", *_GRANITE_OPTIONS, _MLP_BIAS, supported=_NO_WINDOW, imposes_tokenizer=True
)

_GRANITE_HYBRID = _like_llama(
    "GraniteMoeHybridForCausalLM",
    *_GRANITE_OPTIONS,
    Size("ffn_hidden_size", "shared_intermediate_size", 1024),
    Option("moe_router_topk", "num_experts_per_tok", 2),
    Option("mamba_num_groups", "mamba_n_groups", 1),
    Option("mamba_state_dim", "mamba_d_state", 256),
    Option("mamba_conv_width", "mamba_d_conv", 4),
    Option("mamba_conv_bias", "mamba_conv_bias", True),
    Option("mamba_proj_bias", "mamba_proj_bias", False),
    _TIME_STEP_LIMIT,
    GraniteLayers(),
    modules={
        **_mixer("mamba", norm="input_layernorm"),
        f"{_MLP}.up_proj": "layers.{}.shared_mlp.input_linear",
        f"{_MLP}.down_proj": "layers.{}.shared_mlp.output_linear",
        f"{_MOE}.input_norm": "layers.{}.post_attention_layernorm",
        f"{_MOE}.router": "layers.{}.block_sparse_moe.router.layer",
        f"{_MOE}.gate_up": "layers.{}.block_sparse_moe.input_linear",
        f"{_MOE}.down": "layers.{}.block_sparse_moe.output_linear",
        f"{_MOE}.shared_up": "layers.{}.shared_mlp.input_linear",
        f"{_MOE}.shared_down": "layers.{}.shared_mlp.output_linear",
    },
    supported={"hidden_act": ("silu", "swish"), **_NO_WINDOW},
    aliases={"layer_types": "layers_block_type"},
    imposes_tokenizer=True,
)


def _experts(block: str, gate: str, up: str, down: str) -> dict[str, str | tuple[str, ...]]:
    ours, theirs = _MOE, f"layers.{{}}.{block}"
    each, shared = f"{theirs}.experts.{{expert}}", f"{theirs}.shared_experts"
    return {
        ours: f"{theirs}.moe_statics",
        f"{ours}.input_norm": "layers.{}.post_attention_layernorm",
        f"{ours}.router": f"{theirs}.gate",
        f"{ours}.gate_up": (f"{each}.{gate}", f"{each}.{up}"),
        f"{ours}.down": f"{each}.{down}",
        f"{ours}.shared_up": (f"{shared}.{gate}", f"{shared}.{up}"),
        f"{ours}.shared_down": f"{shared}.{down}",
    }


_ERNIE_MOE = _like_llama(
    "Ernie4_5_MoeForCausalLM",
    Rotation(length=131072, base=500000),
    Size("num_moe_experts", "moe_num_experts", 64),
    Size("moe_router_topk", "moe_k", 6),
    Size("moe_ffn_hidden_size", "moe_intermediate_size", 1536),
    ErnieExperts(),
    vocab=103424, is_tied=True, layers=28, width=2560, mlp=12288, heads=20, kv_heads=4, eps=1e-5,
    modules=_experts("mlp", "gate_proj", "up_proj", "down_proj"),
    fixed={"rotary_interleaved": True, "moe_router_enable_expert_bias": True},
    supported={"use_bias": (False,), "moe_norm_min": (1e-12,), **_NO_WINDOW},
    aliases={"moe_num_experts": "num_experts", "moe_k": "num_experts_per_tok"},
    imposes_tokenizer=True,
)  # fmt: skip

_QWEN3_MOE = _like_llama(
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
    modules=_experts("mlp", "gate_proj", "up_proj", "down_proj"),
    fixed={"qk_layernorm": True},
    aliases={"num_experts": "num_local_experts"},
    tokenizer_class="Qwen2Tokenizer",
)  # fmt: skip

_MIXTRAL = _like_llama(
    "MixtralForCausalLM",
    Rotation(length=131072, base=1e6),
    Windows(None, reads_types=False),
    Size("num_moe_experts", "num_local_experts", 8),
    Size("moe_router_topk", "num_experts_per_tok", 2),
    mlp=14336, kv_heads=8, eps=1e-5,
    modules=_experts("block_sparse_moe", "w1", "w3", "w2"),
    aliases={"num_local_experts": "num_experts"},
    imposes_tokenizer=True,
)  # fmt: skip

# Mamba2 and NemotronH call every branch a mixer.
_HYBRID_MODULES: dict[str, str | tuple[str, ...]] = {
    "embedding.word_embeddings": "embeddings",
    **_mixer("mixer", norm="norm"),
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
    _TIME_STEP_LIMIT,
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
        Size("num_layers", "num_hidden_layers", 64),
        OnlyMixers(),
        Size("mamba_num_heads", "num_heads", 128),
        Option("mamba_head_dim", "head_dim", 64),
        Option("mamba_state_dim", "state_size", 128),
        Option("fp32_residual_connection", "residual_in_fp32", True),
    ],
    # A Mamba state has no length, so this bounds only how long a request may run.
    fixed={"normalization": "RMSNorm", "max_sequence_length": 2**20},
    supported={"hidden_act": ("silu", "swish"), "rms_norm": (True,)},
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
    "nemotron_h": _NEMOTRON_H,
    "mamba2": _MAMBA2,
}
# Of checkpoints that also have a vision tower.
TEXT_MODELS = {"gemma3": "gemma3_text"}
