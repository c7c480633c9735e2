"""The formats of quantized checkpoints: their tensors, and what their configs say of a module."""

from __future__ import annotations

import functools
import re
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .._checks import check_choice, check_int
from ._options import Config, given, require

OUTPUTS, INPUTS = -2, -1  # a matrix's axes
# In config.json. The second is the one that compressed-tensors used at first.
QUANTIZATION_KEYS = "quantization_config", "compression_config"


class Module(NamedTuple):
    name: str  # in full
    is_embedding: bool
    is_packed: bool


@dataclass(frozen=True)
class Scheme:
    """How one module is quantized."""

    bits: int
    group_size: int  # -1 is one group
    has_zeros: bool = True
    is_permuted: bool = False  # so it needs the tensor that names each input's group
    added_to_zeros: int = 0

    def __post_init__(self) -> None:
        check_int("bits", self.bits, 1)
        check_choice("bits", self.bits, (4, 8))
        if self.group_size != -1 or type(self.group_size) is not int:
            check_int("group_size", self.group_size, 1, 2**31 - 1)


# None for a module that is left in floats.
Schemes: TypeAlias = Callable[[Module], Scheme | None]


@dataclass(frozen=True)
class Format:
    """Levels and zeros are unsigned fields of int32 words. Zeros are packed along the outputs.

    Attributes:
        levels, scales, zeros, groups, shape: The last word of each tensor's name.
        is_transposed: The outputs are the last axis of its matrices.
        order: The place among a word's values of each of its fields, from the lowest bits up.
    """

    read_config: Callable[[Config], Schemes]
    levels: str
    scales: str
    zeros: str
    groups: str | None = None
    shape: str | None = None
    is_transposed: bool = False
    levels_packed_along: int = INPUTS
    order: Sequence[int] | None = None


def _gptq(config: Config) -> Schemes:
    require(config, "is_marlin_format", False)
    require(config, "rotation", None)
    version = given(config, "checkpoint_format", given(config, "format", "gptq"))
    check_choice("checkpoint_format", version, ("gptq", "gptq_v2"))

    def scheme(options: Config) -> Scheme:
        bits, size = given(options, "bits"), given(options, "group_size", 128)
        is_permuted = bool(options.get("desc_act")) and size != -1
        return Scheme(bits, size, is_permuted=is_permuted, added_to_zeros=int(version == "gptq"))

    usual, exceptions = scheme(config), _option(config, "dynamic", dict)
    rules = {
        _pattern(re.sub("^[+-]:", "", key)): None
        if key.startswith("-:")
        else scheme({**config, **_option(exceptions, key, dict)})
        for key in exceptions
    }
    steps = _option(config, "modules_in_block_to_quantize", list)
    chosen = tuple(f".{name}" for step in steps for name in _texts(step))

    def scheme_of(module: Module) -> Scheme | None:
        if module.name.endswith("lm_head"):
            is_chosen = given(config, "lm_head", True)
        else:
            is_chosen = not module.is_embedding and (not chosen or module.name.endswith(chosen))
        matching = (each for pattern, each in rules.items() if pattern.match(module.name))
        return next(matching, usual) if is_chosen else None

    return scheme_of


def _awq(config: Config) -> Schemes:
    version = given(config, "version", given(config, "format", "gemm"))
    check_choice("version", str(version).lower(), ["gemm"])
    if config.get("backend") == "llm-awq":
        raise ValueError("backend = 'llm-awq' is not supported")
    check_choice("bits", bits := given(config, "bits", given(config, "w_bit", 4)), [4])
    usual = Scheme(bits, given(config, "group_size", given(config, "q_group_size", 128)))
    left = _texts(given(config, "modules_to_not_convert", []))

    def scheme_of(module: Module) -> Scheme | None:
        # AutoAWQ takes "gate" to name gate_proj too, and transformers does not.
        is_left = any(
            f"{key.rstrip('.')}." in f"{module.name}." if module.is_packed else key in module.name
            for key in left
        )
        return None if is_left or module.is_embedding else usual

    return scheme_of


def _compressed_tensors(config: Config) -> Schemes:
    require(config, "kv_cache_scheme", None)
    require(config, "transform_config", {})
    sparsity = _option(config, "sparsity_config", dict)
    check_choice("the format of sparsity_config", given(sparsity, "format", "dense"), ["dense"])
    groups = _option(config, "config_groups", dict)
    by_target: dict[str, Scheme] = {}
    for group in (_option(groups, name, dict) for name in groups):
        require(group, "input_activations", None)
        require(group, "output_activations", None)
        check_choice("format", given(group, "format", config.get("format")), ["pack-quantized"])
        weights = _option(group, "weights", dict)
        require(weights, "type", "int")
        require(weights, "dynamic", False)
        require(weights, "strategy", "group", "channel")
        scheme = Scheme(
            given(weights, "num_bits", 8),
            given(weights, "group_size", -1),
            has_zeros=not given(weights, "symmetric", True),
            is_permuted=weights.get("actorder") in (True, "group", "dynamic"),
        )
        by_target |= dict.fromkeys(_texts(group.get("targets")), scheme)
    chosen, ignored = _targets(list(by_target)), _targets(_texts(given(config, "ignore", [])))

    def scheme_of(module: Module) -> Scheme | None:
        target = None if ignored(module) else chosen(module)
        return by_target[target] if target else None

    return scheme_of


def _targets(targets: list[str]) -> Callable[[Module], str | None]:
    """It gives the one that names a module most exactly: its name, a pattern, or else its class."""
    names = set(targets)
    patterns = {each: _pattern(each[3:]) for each in sorted(names) if each.startswith("re:")}

    def best(module: Module) -> str | None:
        matching = [each for each, pattern in patterns.items() if pattern.match(module.name)]
        candidates = module.name, *matching, "Embedding" if module.is_embedding else "Linear"
        return next((each for each in candidates if each in names), None)

    return best


def _option(config: Config, name: str, kind: type) -> Any:
    if not isinstance(value := given(config, name, kind()), kind):
        raise ValueError(f"{name} must be a {kind.__name__}, got {reprlib.repr(value)}")
    return value


def _texts(names: Any) -> list[str]:
    if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
        raise ValueError(f"modules must be named by a list of texts, got {reprlib.repr(names)}")
    return names


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a valid pattern: {error}") from None


_like_gptq = functools.partial(
    Format, levels="qweight", scales="scales", zeros="qzeros", is_transposed=True
)
FORMATS = {
    "gptq": _like_gptq(_gptq, groups="g_idx"),
    "awq": _like_gptq(_awq, levels_packed_along=OUTPUTS, order=(0, 2, 4, 6, 1, 3, 5, 7)),
    "compressed-tensors": Format(
        _compressed_tensors,
        "weight_packed",
        "weight_scale",
        "weight_zero_point",
        "weight_g_idx",
        "weight_shape",
    ),
}


def read_quantization(config: Config) -> tuple[Format, Schemes] | None:
    """From a model's config. None if it is not quantized."""
    name = next((key for key in QUANTIZATION_KEYS if config.get(key)), None)
    if name is None:
        return None
    options = _option(config, name, dict)
    try:
        check_choice("quant_method", options.get("quant_method"), FORMATS)
        form = FORMATS[options["quant_method"]]
        return form, form.read_config(options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {name}, {error}") from None
