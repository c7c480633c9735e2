"""The rules for which layers have experts, and for what stands beside them."""

from __future__ import annotations

from ._options import Config, Fields, count_layers, count_of, given


class QwenExperts:
    def read(self, config: Config) -> Fields:
        step, named = (
            count_of(config, "decoder_sparse_step", 1, 1),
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
        layers, step = range(count_layers(config)), count_of(config, "moe_layer_interval", 1, 1)
        first = count_of(config, "moe_layer_start_index", 1, 0)
        last = count_of(config, "moe_layer_end_index", -1, -1)
        within = layers[first : None if last < 0 else last + 1]
        shared = count_of(config, "moe_num_shared_experts", 2, 0) * config["moe_intermediate_size"]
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
