"""Between a config.json and a model's description."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._checks import check_choice
from ..network import (
    DTYPES,
    ModelSpec,
    TransformerConfig,
    attention_head_dim,
    expert_width,
    kv_heads,
    mamba_heads,
    mlp_width,
)
from ._families import FAMILIES, TEXT_MODELS
from ._options import Config, Size, given, require

_SHARED_BY_TOWERS = (
    "dtype", "torch_dtype", "quantization_config", "transformers_weights", "tie_word_embeddings",
    "tokenizer_class", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip


def text_model_of(config: Config) -> dict[str, Any]:
    """The config of a checkpoint's text model, if it has a vision tower too."""
    inner = config.get("text_config")
    if not (isinstance(inner, dict) and (kind := TEXT_MODELS.get(str(config.get("model_type"))))):
        return dict(config)
    outer = {name: config[name] for name in _SHARED_BY_TOWERS if config.get(name) is not None}
    if inner.get("final_logit_softcapping"):  # in transformers only a text model's head has a cap
        outer["final_logit_softcapping"] = None
    return inner | outer | {"model_type": kind, "architectures": [FAMILIES[kind].architecture]}


def saved_dtype(config: Config) -> str | None:
    name = given(config, "dtype", config.get("torch_dtype"))
    return name if name in DTYPES else None


def read_config(config: Config) -> ModelSpec:
    check_choice("model_type", config.get("model_type"), FAMILIES)
    family = FAMILIES[config["model_type"]]
    sizes = {rule.theirs: rule.default for rule in family.options if isinstance(rule, Size)}
    config = {**sizes, **config} | {
        name: config[alias]
        for name, alias in family.aliases.items()
        if config.get(alias) is not None
    }
    for name, values in {"is_causal": (True,), **family.supported}.items():
        require(config, name, *values)
    for name in given(config, "architectures", []):
        if not name.endswith(("ForCausalLM", "Model")):
            raise ValueError(f"architectures names {name}, which is not a causal language model")
    fields = dict(family.fixed)
    for rule in family.options:
        fields |= rule.read(config)
    own = {f.name: fields.pop(f.name) for f in dataclasses.fields(ModelSpec) if f.name in fields}
    return ModelSpec(TransformerConfig(**fields), **own)


def write_config(spec: ModelSpec, model_type: str) -> dict[str, Any]:
    """The nearest that this family comes to the description. Read it back to see how near."""
    ours, family = spec.config, FAMILIES[model_type]
    fields = vars(ours) | vars(spec)
    fields |= {
        "num_query_groups": kv_heads(ours),
        "kv_channels": attention_head_dim(ours),
        "softmax_scale": given(fields, "softmax_scale", attention_head_dim(ours) ** -0.5),
        "ffn_hidden_size": mlp_width(ours),
        "moe_ffn_hidden_size": expert_width(ours),
        "mamba_num_heads": mamba_heads(ours)
        if "M" in "".join(spec.layout)
        else ours.mamba_num_groups,
        "add_attention_bias": given(fields, "add_attention_bias", ours.add_bias_linear),
    }
    config = {"model_type": model_type, "architectures": [family.architecture]}
    for rule in family.options:
        config |= rule.write(fields)
    return config | {
        alias: config[name] for name, alias in family.aliases.items() if name in config
    }
