"""How each of transformers' architectures maps onto our models: its options, and its tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._checks import check_choice
from ._config import TransformerConfig
from ._gpt import GPTModel
from ._language_model import LanguageModel
from ._mamba import MambaModel, mamba_stack_spec
from ._rotary import SCALING_KEYS


@dataclass(frozen=True)
class Blueprint:
    config: TransformerConfig
    vocab_size: int
    build: Callable[..., LanguageModel]  # all but the config and the tying of the head is bound
    tied: bool
    # From our modules to theirs, with {} for a layer's index. Several of theirs are joined along
    # the outputs. Their names lack the prefix that a checkpoint may have.
    modules: Mapping[str, str | tuple[str, ...]]
    max_sequence_length: int
    stores_in_by_out: bool = False
    branches: str = "*-"  # those that it has, by their symbols in `mamba_stack_spec`


class Options:
    """A config.json. Defaults are transformers', since it leaves some out when it saves."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def size(self, name: str, default: int) -> int:
        """For an option that may be left out, but may not be null."""
        if (value := self._values.get(name, default)) is None:
            raise ValueError(f"{name} is missing")
        return value

    def with_aliases(self, **aliases: str) -> Options:
        """An option may be given under a second name, which then wins."""
        given = {name: self.get(alias) for name, alias in aliases.items()}
        return Options({**self._values, **{k: v for k, v in given.items() if v is not None}})

    def require(self, name: str, *supported: Any) -> None:
        """For an option that changes the results, of which we lack the other values."""
        if (value := self.get(name, supported[0])) not in supported:
            raise ValueError(f"{name} = {value!r} is not supported")

    def activation(self, name: str, default: str) -> str:
        check_choice(name, self.get(name, default), _ACTIVATIONS)
        return _ACTIVATIONS[self.get(name, default)]


_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "squared_relu",
    "silu": "silu",
    "swish": "silu",
}


def _gpt2(options: Options) -> Blueprint:
    options = options.with_aliases(
        n_layer="num_hidden_layers",
        n_embd="hidden_size",
        n_head="num_attention_heads",
        n_positions="max_position_embeddings",
    )
    options.require("add_cross_attention", False)
    options.require("scale_attn_by_inverse_layer_idx", False)
    options.require("pruned_heads", {})
    config = TransformerConfig(
        options.size("n_layer", 12),
        options.size("n_embd", 768),
        options.size("n_head", 12),
        ffn_hidden_size=options.get("n_inner"),
        activation_func=options.activation("activation_function", "gelu_new"),
        layernorm_epsilon=options.get("layer_norm_epsilon", 1e-5),
        softmax_scale=None if options.get("scale_attn_weights", True) else 1.0,
    )
    modules = {
        "embedding.word_embeddings": "wte",
        "embedding.position_embeddings": "wpe",
        "decoder.layers.{}.self_attention.input_norm": "h.{}.ln_1",
        "decoder.layers.{}.self_attention.qkv_proj": "h.{}.attn.c_attn",
        "decoder.layers.{}.self_attention.out_proj": "h.{}.attn.c_proj",
        "decoder.layers.{}.mlp.input_norm": "h.{}.ln_2",
        "decoder.layers.{}.mlp.up_proj": "h.{}.mlp.c_fc",
        "decoder.layers.{}.mlp.down_proj": "h.{}.mlp.c_proj",
        "decoder.final_norm": "ln_f",
    }
    tied = options.get("tie_word_embeddings", True)
    length = options.get("n_positions", 1024)
    vocab_size = options.size("vocab_size", 50257)
    return Blueprint(config, vocab_size, GPTModel, tied, modules, length, stores_in_by_out=True)


def _llama(options: Options) -> Blueprint:
    options.require("rope_interleaved", False)
    options.require("partial_rotary_factor", 1)
    options.require("sliding_window", None)
    config = TransformerConfig(
        options.size("num_hidden_layers", 32),
        options.size("hidden_size", 4096),
        options.size("num_attention_heads", 32),
        num_query_groups=options.get("num_key_value_heads"),
        kv_channels=options.get("head_dim"),
        ffn_hidden_size=options.size("intermediate_size", 11008),
        activation_func=options.activation("hidden_act", "silu"),
        gated_linear_unit=True,
        normalization="RMSNorm",
        layernorm_epsilon=options.get("rms_norm_eps", 1e-6),
        add_bias_linear=options.get("mlp_bias", False),
        add_attention_bias=options.get("attention_bias", False),
    )
    length = options.get("max_position_embeddings", 2048)
    build = functools.partial(GPTModel, position_embedding_type="rope", **_rotary(options, length))
    modules: dict[str, str | tuple[str, ...]] = {
        "embedding.word_embeddings": "embed_tokens",
        "decoder.layers.{}.self_attention.input_norm": "layers.{}.input_layernorm",
        "decoder.layers.{}.self_attention.qkv_proj": _qkv("layers.{}.self_attn"),
        "decoder.layers.{}.self_attention.out_proj": "layers.{}.self_attn.o_proj",
        "decoder.layers.{}.mlp.input_norm": "layers.{}.post_attention_layernorm",
        "decoder.layers.{}.mlp.up_proj": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "decoder.layers.{}.mlp.down_proj": "layers.{}.mlp.down_proj",
        "decoder.final_norm": "norm",
    }
    tied = options.get("tie_word_embeddings", False)
    return Blueprint(config, options.size("vocab_size", 32000), build, tied, modules, length)


def _rotary(options: Options, length: int) -> dict[str, Any]:
    # transformers 4 has rope_theta beside rope_scaling, and 5 has both in rope_parameters.
    rope = Options(dict(options.get("rope_scaling") or options.get("rope_parameters", {})))
    rope.require("partial_rotary_factor", 1)
    kind = rope.get("rope_type", rope.get("type", "default"))
    check_choice("rope_type", kind, ("default", *SCALING_KEYS))
    scaling = {name: rope.get(name) for name in SCALING_KEYS.get(kind, ())}
    if (original := "original_max_position_embeddings") in scaling:
        scaling[original] = options.get(original, rope.get(original, length))
    if missing := sorted(name for name in scaling if scaling[name] is None):
        raise ValueError(f"{kind} rope scaling lacks {', '.join(missing)}")
    return {
        "rotary_base": rope.get("rope_theta", options.get("rope_theta", 10000)),
        "rope_scaling": {"rope_type": kind, **scaling} if scaling else None,
    }


def _qkv(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.{part}_proj" for part in "qkv")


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

# A Mamba state has no length, so this bounds only how long a request may run.
_MAMBA2_MAX_SEQUENCE_LENGTH = 2**20


def _mamba2(options: Options) -> Blueprint:
    options.require("hidden_act", "silu", "swish")
    options.require("rms_norm", True)
    config = TransformerConfig(
        options.size("num_hidden_layers", 64),
        options.size("hidden_size", 4096),
        normalization="RMSNorm",
        layernorm_epsilon=options.get("layer_norm_epsilon", 1e-5),
        mamba_num_heads=options.size("num_heads", 128),
        mamba_head_dim=options.get("head_dim", 64),
        mamba_num_groups=options.get("n_groups", 8),
        mamba_state_dim=options.get("state_size", 128),
        mamba_conv_width=options.get("conv_kernel", 4),
        mamba_conv_bias=options.get("use_conv_bias", True),
        mamba_proj_bias=options.get("use_bias", False),
        mamba_dt_limit=tuple(options.get("time_step_limit", (0.0, math.inf))),
        fp32_residual_connection=options.get("residual_in_fp32", True),
    )
    build = functools.partial(MambaModel, mamba_stack_spec=mamba_stack_spec)
    tied = options.get("tie_word_embeddings", False)
    vocab_size, length = options.size("vocab_size", 32768), _MAMBA2_MAX_SEQUENCE_LENGTH
    return Blueprint(config, vocab_size, build, tied, _HYBRID_MODULES, length, branches="M")


_BLOCK_SYMBOLS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def _nemotron_h(options: Options) -> Blueprint:
    options = options.with_aliases(
        layers_block_type="layer_types",
        n_groups="mamba_n_groups",
        conv_kernel="mamba_d_conv",
        use_conv_bias="mamba_conv_bias",
        time_step_limit="mamba_dt_limit",
    )
    options.require("mamba_hidden_act", "silu", "swish")
    options.require("sliding_window", None)
    options.require("attention_bias", False)
    options.require("num_nextn_predict_layers", 0)
    options.require("mamba_proj_bias", False, options.get("use_bias", False))
    if blocks := options.get("layers_block_type"):
        for block in blocks:
            check_choice("layers_block_type", block, _BLOCK_SYMBOLS)
        pattern = "".join(_BLOCK_SYMBOLS[block] for block in blocks)
    elif not (pattern := options.get("hybrid_override_pattern")):
        raise ValueError("layers_block_type is missing, and so is hybrid_override_pattern")
    if "E" in pattern:
        raise ValueError("mixture-of-experts layers (moe, E) are not supported")

    kv_heads = options.get("num_key_value_heads") if "num_key_value_heads" in options else 8
    config = TransformerConfig(
        len(pattern),
        options.size("hidden_size", 4096),
        options.size("num_attention_heads", 32),
        num_query_groups=kv_heads,
        kv_channels=options.get("head_dim", options.get("attention_head_dim", 128)),
        ffn_hidden_size=options.size("intermediate_size", 21504),
        activation_func=options.activation("mlp_hidden_act", "relu2"),
        normalization="RMSNorm",
        layernorm_epsilon=options.get("layer_norm_epsilon", 1e-5),
        add_bias_linear=options.get("mlp_bias", False),
        add_attention_bias=False,
        mamba_num_heads=options.size("mamba_num_heads", 128),
        mamba_head_dim=options.get("mamba_head_dim", 64),
        mamba_num_groups=options.get("n_groups", 8),
        mamba_state_dim=options.get("ssm_state_size", 128),
        mamba_conv_width=options.get("conv_kernel", 4),
        mamba_conv_bias=options.get("use_conv_bias", True),
        mamba_proj_bias=options.get("use_bias", False),
        mamba_dt_limit=tuple(options.get("time_step_limit", (0.0, math.inf))),
        fp32_residual_connection=options.get("residual_in_fp32", False),
    )
    build = functools.partial(
        MambaModel, mamba_stack_spec=mamba_stack_spec, hybrid_override_pattern=pattern
    )
    tied = options.get("tie_word_embeddings", False)
    length = options.get("max_position_embeddings", 4096)
    vocab_size = options.size("vocab_size", 131072)
    return Blueprint(config, vocab_size, build, tied, _HYBRID_MODULES, length, branches=pattern)


_ARCHITECTURES = {"gpt2": _gpt2, "llama": _llama, "mamba2": _mamba2, "nemotron_h": _nemotron_h}


def read_blueprint(options: Options) -> Blueprint:
    check_choice("model_type", options.get("model_type"), _ARCHITECTURES)
    options.require("quantization_config", None)
    options.require("is_causal", True)
    for name in options.get("architectures", []):
        if not name.endswith(("ForCausalLM", "Model")):
            raise ValueError(f"architectures names {name}, which is not a causal language model")
    return _ARCHITECTURES[options.get("model_type")](options)
