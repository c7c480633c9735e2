"""How the options in a config.json become a model's description, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from .._checks import check_choice, check_int, check_real

# The fields of a ModelSpec and of its TransformerConfig, in one mapping.
Fields: TypeAlias = dict[str, Any]
Config: TypeAlias = Mapping[str, Any]


class Rule(Protocol):
    def read(self, config: Config) -> Fields: ...

    def write(self, fields: Fields) -> Config: ...


def given(config: Config, name: str, default: Any = None) -> Any:
    value = config.get(name)
    return default if value is None else value


def count_of(config: Config, name: str, default: int, least: int) -> int:
    check_int(name, value := given(config, name, default), least)
    return int(value)


def count_layers(config: Config) -> int:
    check_int("num_hidden_layers", count := config["num_hidden_layers"], 1, 4096)
    return int(count)


def for_each_layer(config: Config, name: str, default: Sequence[Any]) -> Sequence[Any]:
    values: Sequence[Any] = given(config, name, default)
    if not isinstance(values, list) or len(values) < len(default):
        raise ValueError(f"{name} must be a list with an entry for each of {len(default)} layers")
    return values[: len(default)]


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
        if config[self.theirs] is None:
            raise ValueError(f"{self.theirs} is missing")
        return super().read(config)


class Nullable(Option):
    """Null is not the default: it turns the option off, or lets it follow from the others."""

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


@dataclass(frozen=True)
class Power:
    """Ours is theirs to this power."""

    ours: str
    theirs: str
    default: float
    exponent: float
    is_written: bool = True

    def read(self, config: Config) -> Fields:
        check_real(self.theirs, value := given(config, self.theirs, self.default), 1e-9, 1e9)
        return {self.ours: value**self.exponent}

    def write(self, fields: Fields) -> Config:
        value = round((abs(fields[self.ours]) or 1) ** (1 / self.exponent), 9)
        return {self.theirs: int(value) if value % 1 == 0 else value} if self.is_written else {}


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


class OnlyMixers:
    def read(self, config: Config) -> Fields:
        return {"hybrid_pattern": "M" * config["num_hidden_layers"]}

    def write(self, fields: Fields) -> Config:
        return {}
