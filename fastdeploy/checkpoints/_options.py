"""How the options in a config.json become a model's description, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from .._checks import check_choice
from ..network import SCALING_KEYS

# The fields of a ModelSpec and of its TransformerConfig, in one mapping.
Fields: TypeAlias = dict[str, Any]
Config: TypeAlias = Mapping[str, Any]


class Rule(Protocol):
    def read(self, config: Config) -> Fields: ...

    def write(self, fields: Fields) -> Config: ...


def given(config: Config, name: str, default: Any = None) -> Any:
    value = config.get(name)
    return default if value is None else value


def require(config: Config, name: str, *supported: Any) -> None:
    """For an option that changes the results, of which we lack the other values."""
    if (value := given(config, name, supported[0])) not in supported:
        raise ValueError(f"{name} = {value!r} is not supported")


@dataclass(frozen=True)
class Option:
    """One of our fields under transformers' name and default, which holds for null too."""

    ours: str
    theirs: str
    default: Any = None
    convert: Callable[[Any], Any] | None = None

    def read(self, config: Config) -> Fields:
        value = given(config, self.theirs, self.default)
        return {self.ours: self.convert(value) if self.convert else value}

    def write(self, fields: Fields) -> Config:
        return {self.theirs: fields[self.ours]}


class Size(Option):
    """It may be left out, but may not be null."""

    def read(self, config: Config) -> Fields:
        if config.get(self.theirs, self.default) is None:
            raise ValueError(f"{self.theirs} is missing")
        return super().read(config)


class Nullable(Option):
    """Null means that it follows from the other sizes."""

    def read(self, config: Config) -> Fields:
        return {self.ours: config.get(self.theirs, self.default)}


@dataclass(frozen=True)
class Choice:
    """`values` leads from theirs to ours. Of several with one meaning, the first is written."""

    ours: str
    theirs: str
    default: Any
    values: Mapping[Any, Any]

    def read(self, config: Config) -> Fields:
        check_choice(self.theirs, value := given(config, self.theirs, self.default), self.values)
        return {self.ours: self.values[value]}

    def write(self, fields: Fields) -> Config:
        same = (theirs for theirs, ours in self.values.items() if ours == fields[self.ours])
        return {self.theirs: next(same, self.default)}


@dataclass(frozen=True)
class Echo:
    """An option that transformers ignores. It may be set only where the one that counts is."""

    theirs: str
    counts: str

    def read(self, config: Config) -> Fields:
        require(config, self.theirs, False, given(config, self.counts, False))
        return {}

    def write(self, fields: Fields) -> Config:
        return {}


class RotaryPositions:
    """transformers 4 has rope_theta beside rope_scaling, and 5 has both in rope_parameters."""

    def __init__(self, default_length: int) -> None:
        self._default_length = default_length

    def read(self, config: Config) -> Fields:
        length = given(config, "max_position_embeddings", self._default_length)
        rope = dict(config.get("rope_scaling") or given(config, "rope_parameters", {}))
        require(rope, "partial_rotary_factor", 1)
        kind = given(rope, "rope_type", given(rope, "type", "default"))
        check_choice("rope_type", kind, ("default", *SCALING_KEYS))
        scaling = {name: rope.get(name) for name in SCALING_KEYS.get(kind, ())}
        if (original := "original_max_position_embeddings") in scaling:
            scaling[original] = given(config, original, given(rope, original, length))
        if missing := sorted(name for name in scaling if scaling[name] is None):
            raise ValueError(f"{kind} rope scaling lacks {', '.join(missing)}")
        return {
            "position_embedding_type": "rope",
            "max_sequence_length": length,
            "rotary_base": given(rope, "rope_theta", given(config, "rope_theta", 10000)),
            "rope_scaling": {"rope_type": kind, **scaling} if scaling else None,
        }

    def write(self, fields: Fields) -> Config:
        scaling = fields["rope_scaling"] or {"rope_type": "default"}
        return {
            "max_position_embeddings": fields["max_sequence_length"],
            "rope_parameters": {**scaling, "rope_theta": float(fields["rotary_base"])},
        }


class HybridPattern:
    """Which layers are Mamba, attention and MLPs, as a list of names or as our symbols."""

    _SYMBOLS = {  # noqa: RUF012
        "mamba": "M",
        "linear_attention": "M",
        "attention": "*",
        "full_attention": "*",
        "mlp": "-",
        "moe": "E",
    }

    def read(self, config: Config) -> Fields:
        if blocks := config.get("layers_block_type"):
            for block in blocks:
                check_choice("layers_block_type", block, self._SYMBOLS)
            pattern = "".join(self._SYMBOLS[block] for block in blocks)
        elif not (pattern := config.get("hybrid_override_pattern", "")):
            raise ValueError("layers_block_type is missing, and so is hybrid_override_pattern")
        if "E" in pattern:
            raise ValueError("mixture-of-experts layers (moe, E) are not supported")
        for symbol in pattern:
            check_choice("a symbol of hybrid_override_pattern", symbol, "M*-")
        return {"hybrid_pattern": pattern, "num_layers": len(pattern)}

    def write(self, fields: Fields) -> Config:
        return {"hybrid_override_pattern": fields["hybrid_pattern"]}


@dataclass(frozen=True)
class OnlyMixers:
    default_layers: int

    def read(self, config: Config) -> Fields:
        fields = Size("num_layers", "num_hidden_layers", self.default_layers).read(config)
        return fields | {"hybrid_pattern": "M" * fields["num_layers"]}

    def write(self, fields: Fields) -> Config:
        return {"num_hidden_layers": fields["num_layers"]}
