"""The rules for which layers have a recurrent state, and for its sizes."""

from __future__ import annotations

from .._checks import check_choice
from ..network import quotient
from ._options import Config, Fields, count_layers, count_of, for_each_layer, given
from ._positions import all_but_each

_LINEAR, _FULL = "linear_attention", "full_attention"


class DeltaLayers:
    def read(self, config: Config) -> Fields:
        is_linear = all_but_each("full_attention_interval", 4)
        usual = [_LINEAR if is_linear(config, i) else _FULL for i in range(count_layers(config))]
        kinds = for_each_layer(config, "layer_types", usual)
        for kind in kinds:
            check_choice("layer_types", kind, (_LINEAR, _FULL))
        linear = tuple(index for index, kind in enumerate(kinds) if kind == _LINEAR)
        return {"linear_attention_layers": linear}

    def write(self, fields: Fields) -> Config:
        layers, linear = range(fields["num_layers"]), fields["linear_attention_layers"]
        return {"layer_types": [_LINEAR if index in linear else _FULL for index in layers]}


class FalconMixers:
    """Every layer has one."""

    def read(self, config: Config) -> Fields:
        expanded = count_of(config, "mamba_expand", 2, 1) * config["hidden_size"]
        # Only a null width follows from the hidden size.
        inner = count_of({"mamba_d_ssm": 1024, **config}, "mamba_d_ssm", expanded, 1)
        heads = count_of(config, "mamba_n_heads", 128, 1)
        if config.get("projectors_bias", False) != given(config, "mamba_proj_bias", False):
            raise ValueError("projectors_bias must equal mamba_proj_bias")
        norm = "before_gate" if config.get("mamba_norm_before_gate", True) else "after_gate"
        return {
            "mamba_layers": tuple(range(count_layers(config))),
            "mamba_num_heads": heads,
            "mamba_head_dim": quotient("mamba_d_ssm", inner, "mamba_n_heads", heads),
            "mamba_norm": norm if config.get("mamba_rms_norm") else "none",
        }

    def write(self, fields: Fields) -> Config:
        return {
            "mamba_d_ssm": fields["mamba_num_heads"] * fields["mamba_head_dim"],
            "mamba_n_heads": fields["mamba_num_heads"],
            "mamba_d_head": fields["mamba_head_dim"],
            "projectors_bias": fields["mamba_proj_bias"],
            "mamba_rms_norm": fields["mamba_norm"] != "none",
            "mamba_norm_before_gate": fields["mamba_norm"] == "before_gate",
        }


class GraniteLayers:
    """Attention or a mixer, and then a shared MLP, which may have experts beside it."""

    _MIXERS, _ATTENTION = ("linear_attention", "mamba"), ("full_attention", "attention")

    def read(self, config: Config) -> Fields:
        kinds = for_each_layer(config, "layer_types", ["mamba"] * count_layers(config))
        for kind in kinds:
            check_choice("layer_types", kind, self._MIXERS + self._ATTENTION)
        inner = count_of(config, "mamba_expand", 2, 1) * config["hidden_size"]
        heads, shared = (
            count_of(config, "mamba_n_heads", 128, 1),
            config["shared_intermediate_size"],
        )
        experts = count_of(config, "num_local_experts", 8, 0)
        rotates = config.get("position_embedding_type") == "rope"
        return {
            "mamba_layers": tuple(i for i, kind in enumerate(kinds) if kind in self._MIXERS),
            "mamba_num_heads": heads,
            "mamba_head_dim": inner // heads,
            "num_moe_experts": experts or None,
            "moe_ffn_hidden_size": config["intermediate_size"],
            "moe_shared_expert_intermediate_size": shared if experts else None,
            "position_embedding_type": "rope" if rotates else "none",
        }

    def write(self, fields: Fields) -> Config:
        layers, inner = (
            range(fields["num_layers"]),
            fields["mamba_num_heads"] * fields["mamba_head_dim"],
        )
        kinds = (self._MIXERS if i in fields["mamba_layers"] else self._ATTENTION for i in layers)
        shared = fields["moe_shared_expert_intermediate_size"] or fields["ffn_hidden_size"]
        return {
            "layer_types": [names[0] for names in kinds],
            "mamba_n_heads": fields["mamba_num_heads"],
            "mamba_expand": inner // fields["hidden_size"],
            "num_local_experts": fields["num_moe_experts"] or 0,
            "intermediate_size": fields["moe_ffn_hidden_size"],
            "shared_intermediate_size": shared,
            "position_embedding_type": fields["position_embedding_type"],
        }
