"""The rules for what attention knows of positions: rotations and windows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._checks import check_choice, check_int, check_real
from ..network import SCALING_KEYS
from ._options import Config, Fields, count_layers, for_each_layer, given, require

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Rotation:
    """transformers 4 has rope_theta beside rope_scaling, and 5 has both in rope_parameters.

    Attributes:
        length, base, original_length: The family's defaults.
        partial: Its default share of a head that turns, if it has that option.
        kinds: What the family means by other names for `rope_type`.
    """

    length: int
    base: float = 10000
    original_length: int | None = None
    partial: float | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)

    def read(self, config: Config) -> Fields:
        length = given(config, "max_position_embeddings", self.length)
        rope = dict(config.get("rope_scaling") or given(config, "rope_parameters", {}))
        if not self.partial:
            require(config, _PARTIAL, 1)
            require(rope, _PARTIAL, 1)
        kind = given(rope, "rope_type", given(rope, "type", "default"))
        check_choice("rope_type", kind := self.kinds.get(kind, kind), ("default", *SCALING_KEYS))
        original = given(config, _ORIGINAL, self.original_length or given(rope, _ORIGINAL, length))
        rope[_ORIGINAL] = original
        if kind in ("yarn", "longrope"):
            check_int(_ORIGINAL, original, 1)
            rope["factor"] = given(rope, "factor", length / original)
            check_real("factor", rope["factor"], 1e-6, 1e6)
            if kind == "yarn":  # owners turn it on by its factor alone
                length = max(length, int(original * rope["factor"]))
        keys = SCALING_KEYS.get(kind, {})
        scaling = {name: rope[name] for name in keys if rope.get(name) is not None}
        if missing := sorted(name for name in keys if keys[name] and name not in scaling):
            raise ValueError(f"{kind} rope scaling lacks {', '.join(missing)}")
        return {
            "position_embedding_type": "rope",
            "max_sequence_length": length,
            "rotary_base": given(rope, "rope_theta", given(config, "rope_theta", self.base)),
            "rotary_percent": given(rope, _PARTIAL, given(config, _PARTIAL, self.partial or 1.0)),
            "rope_scaling": {"rope_type": kind, **scaling} if scaling else None,
        }

    def write(self, fields: Fields) -> Config:
        rope = dict(fields["rope_scaling"] or {"rope_type": "default"})
        rope["rope_theta"] = float(fields["rotary_base"])
        if self.partial:
            rope[_PARTIAL] = fields["rotary_percent"]
        written = {
            "max_position_embeddings": fields["max_sequence_length"],
            "rope_parameters": rope,
        }
        if self.original_length:
            written[_ORIGINAL] = rope.get(_ORIGINAL, fields["max_sequence_length"])
        return written


@dataclass(frozen=True)
class TwoRotations:
    """Layers with a window have a base of their own, and no scaling."""

    full: Rotation
    windowed_base: float

    def read(self, config: Config) -> Fields:
        both = given(config, "rope_parameters", {})
        for kind in both:
            check_choice("a key of rope_parameters", kind, (_FULL, _SLIDING))
        full, windowed = given(both, _FULL, {}), given(both, _SLIDING, {})
        require(windowed, "rope_type", "default")
        base = given(config, "rope_local_base_freq", self.windowed_base)
        flat = {"rope_parameters": full | given(config, "rope_scaling", {}), "rope_scaling": None}
        fields = self.full.read({**config, **flat, _ORIGINAL: None})
        return fields | {"windowed_rotary_base": given(windowed, "rope_theta", base)}

    def write(self, fields: Fields) -> Config:
        written = dict(self.full.write(fields))
        base = float(fields["windowed_rotary_base"] or fields["rotary_base"])
        windowed = {"rope_type": "default", "rope_theta": base}
        return written | {
            "rope_parameters": {_FULL: written["rope_parameters"], _SLIDING: windowed}
        }


@dataclass(frozen=True)
class Windows:
    """Which layers have a sliding window.

    Attributes:
        size: The family's default.
        has_window: From the config and a layer's index, where there are no `layer_types`.
        switch: The option without which there is no window.
        reads_types: Whether `layer_types` counts.
    """

    size: int | None
    has_window: Callable[[Config, int], Any] = lambda config, index: True
    switch: str | None = None
    reads_types: bool = True

    def read(self, config: Config) -> Fields:
        is_on = self.switch is None or config.get(self.switch)
        size, count = (
            config.get("sliding_window", self.size) if is_on else None,
            count_layers(config),
        )
        usual = [_SLIDING if size and self.has_window(config, i) else _FULL for i in range(count)]
        kinds = for_each_layer(config, "layer_types", usual) if self.reads_types else usual
        for kind in kinds:
            check_choice("layer_types", kind, (_FULL,) if size is None else (_FULL, _SLIDING))
        if _SLIDING not in kinds:
            return {}
        full = tuple(index for index, kind in enumerate(kinds) if kind == _FULL)
        return {"sliding_window": size, "full_attention_layers": full}

    def write(self, fields: Fields) -> Config:
        size, full = fields["sliding_window"], fields["full_attention_layers"]
        kinds = [_SLIDING if size and i not in full else _FULL for i in range(fields["num_layers"])]
        switch = {self.switch: bool(size)} if self.switch else {}
        types = {"layer_types": kinds} if self.reads_types else {}
        return {"sliding_window": size or self.size, **types, **switch}


def all_but_each(name: str, default: int) -> Callable[[Config, int], bool]:
    """True of all layers but the last of each run, whose length is the option `name`."""

    def is_inside(config: Config, index: int) -> bool:
        check_int(name, period := given(config, name, default), 1)
        return bool((index + 1) % period)

    return is_inside


class LayersWithoutRotation:
    """Despite its name, `no_rope_layers` has a 1 for each layer that rotates."""

    def read(self, config: Config) -> Fields:
        return {"layers_without_rope": self.of(config)}

    @staticmethod
    def of(config: Config) -> tuple[int, ...]:
        rotates = all_but_each("no_rope_layer_interval", 4)
        usual = [rotates(config, index) for index in range(count_layers(config))]
        flags = for_each_layer(config, "no_rope_layers", usual)
        return tuple(index for index, flag in enumerate(flags) if not flag)

    def write(self, fields: Fields) -> Config:
        without = fields["layers_without_rope"]
        return {"no_rope_layers": [int(i not in without) for i in range(fields["num_layers"])]}
