"""The rules for which layers have experts, and for what stands beside them."""

from __future__ import annotations

from .._checks import check_choice, check_int
from ._options import Config, Fields, count_layers, for_each_layer, given


def _count(config: Config, name: str, default: int, least: int) -> int:
    check_int(name, value := given(config, name, default), least)
    return int(value)


class QwenExperts:
    def read(self, config: Config) -> Fields:
        step, named = (
            _count(config, "decoder_sparse_step", 1, 1),
            given(config, "mlp_only_layers", []),
        )
        dense = (
            index for index in range(count_layers(config)) if index in named or (index + 1) % step
        )
        return {"dense_layers": tuple(dense)}

    def write(self, fields: Fields) -> Config:
        return {"mlp_only_layers": list(fields["dense_layers"])}


class ErnieExperts:
    """A range of layers has experts, some of which every token gets."""

    def read(self, config: Config) -> Fields:
        layers, step = range(count_layers(config)), _count(config, "moe_layer_interval", 1, 1)
        first = _count(config, "moe_layer_start_index", 1, 0)
        last = _count(config, "moe_layer_end_index", -1, -1)
        within = layers[first : None if last < 0 else last + 1]
        shared = _count(config, "moe_num_shared_experts", 2, 0) * config["moe_intermediate_size"]
        return {
            "dense_layers": tuple(i for i in layers if i not in within or (i + 1) % step),
            "moe_shared_expert_intermediate_size": shared or None,
        }

    def write(self, fields: Fields) -> Config:
        sparse = [i for i in range(fields["num_layers"]) if i not in fields["dense_layers"]] or [0]
        shared = fields["moe_shared_expert_intermediate_size"] or 0
        return {
            "moe_layer_start_index": sparse[0],
            "moe_layer_end_index": sparse[-1],
            "moe_num_shared_experts": shared // fields["moe_ffn_hidden_size"],
        }


class GraniteLayers:
    """Attention or a mixer, and then a shared MLP, which may have experts beside it."""

    _MIXERS, _ATTENTION = ("linear_attention", "mamba"), ("full_attention", "attention")

    def read(self, config: Config) -> Fields:
        kinds = for_each_layer(config, "layer_types", ["mamba"] * count_layers(config))
        for kind in kinds:
            check_choice("layer_types", kind, self._MIXERS + self._ATTENTION)
        inner = _count(config, "mamba_expand", 2, 1) * config["hidden_size"]
        heads, shared = _count(config, "mamba_n_heads", 128, 1), config["shared_intermediate_size"]
        experts = _count(config, "num_local_experts", 8, 0)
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
