"""How to continue a prompt. An option's check, its flag and its way to `sample` come from here."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from .. import _input_limits as limits
from .._checks import check_int, check_real

_MOST = 2**63 - 1
_CONSTRAINTS = "json_schema", "regex", "choices"
# Well inside float32, so that no option rounds to zero or to infinity.
_TINY, _HUGE = 1e-30, 1e30
_FLOAT32_MAX = (2 - 2**-23) * 2**127


class _Unset:
    """Marks a default, so that a checkpoint's own can take its place. `replace` keeps the mark."""


class _UnsetInt(_Unset, int): ...


class _UnsetFloat(_Unset, float): ...


class _UnsetTuple(_Unset, tuple[Any, ...]): ...


_UNSET = {int: _UnsetInt, float: _UnsetFloat, tuple: _UnsetTuple}


def is_unset(value: object) -> bool:
    return isinstance(value, _Unset)


class Option(NamedTuple):
    """
    Attributes:
        kind: int, float, bool, "text", "texts", "ids", "schema" or "biases".
        read: Checks a value, and returns a copy that later changes to it cannot reach.
        use: "row" if `sample` takes it for each row, and "penalty" if that also needs the history.
    """

    kind: type | str
    help: str
    read: Callable[[str, Any], Any]
    use: str = ""


def _option(default: Any, *option: Any) -> Any:
    default = _UNSET[type(default)](default) if type(default) in _UNSET else default
    return field(default=default, metadata={"option": Option(*option)})


def _number(kind: type, default: Any, low: float, high: Any, help: str, use: str = "") -> Any:
    def read(name: str, value: Any) -> Any:
        if value is not None or not (default is None or name == "max_tokens"):
            (check_int if kind is int else check_real)(name, value, low, high)  # type: ignore[arg-type]
        return value

    return _option(default, kind, help, read, use)


_int, _real = functools.partial(_number, int), functools.partial(_number, float)


def _flag(default: bool, help: str) -> Any:
    return _option(default, bool, help, lambda name, value: value)


def _texts(default: tuple[()] | None, most: limits.Limit, help: str) -> Any:
    def read(name: str, given: Any) -> tuple[str, ...] | None:
        if given and not hasattr(given, "__iter__"):
            raise TypeError(f"{name} must be a string or a list of them, got {given!r}")
        listed = (given,) if isinstance(given, str) else given or ()
        most.check(name, len(strings := tuple(itertools.islice(listed, most.most + 1))))
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(
                f"{name} must hold strings that are not empty, got {reprlib.repr(strings)}"
            )
        if most is limits.CHOICES:
            limits.CONSTRAINT.check(name, sum(map(len, strings)))
        else:
            limits.PHRASE.check(name, max(map(len, strings), default=0))
        _read_text(name, "".join(strings))
        if not strings and default is None and given is not None:
            raise ValueError(f"{name} must hold a string, or be None")
        return strings or default

    return _option(default, "texts", help, read)


def _ids(default: tuple[()] | None, help: str) -> Any:
    def read(name: str, ids: Any) -> tuple[int, ...] | None:
        if ids is None:
            return default
        if not hasattr(ids, "__len__"):
            raise TypeError(f"{name} must be a list of ids, got {ids!r}")
        if default is None and not len(ids):
            raise ValueError(f"{name} must hold an id, or be None")
        limits.IDS.check(name, len(ids))
        for token in ids:
            check_int(f"an id in {name}", token, 0)
        return tuple(map(int, ids))

    return _option(default, "ids", help, read)


def _read_biases(name: str, given: Any) -> dict[int, float]:
    limits.IDS.check(name, len(biases := dict(given or {})))
    for token, bias in biases.items():
        check_int(f"a key of {name}", token, 0)
        check_real(f"{name}[{token}]", bias, -math.inf, _HUGE)
        if bias < -_FLOAT32_MAX:
            biases[token] = -math.inf
    return biases


def _read_schema(name: str, schema: Any) -> Any:
    if not isinstance(schema, Mapping | str | None):
        raise TypeError(f"{name} must be a dict or JSON text, got {reprlib.repr(schema)}")
    limits.CONSTRAINT.check_data(name, schema)
    return copy.deepcopy(schema)


def _read_text(name: str, text: Any) -> Any:
    if not isinstance(text, str | None):
        raise TypeError(f"{name} must be a string, got {reprlib.repr(text)}")
    try:
        (text or "").encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode") from None
    return text


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of `fastdeploy.ops.gpu.sample`, and when to stop.

    What is left unset comes from the checkpoint's generation_config.json, if that has it.

    Attributes:
    """

    temperature: float = _real(1.0, 0, _FLOAT32_MAX, "0 is greedy", "row")
    top_k: int = _int(0, -1, _MOST, "draw from the k likeliest tokens; 0 and -1 keep all", "row")
    top_p: float = _real(1.0, 0, 1, "draw from the likeliest tokens that hold this mass", "row")
    min_p: float = _real(0.0, 0, 1, "drop tokens under this part of the top probability", "row")
    seed: int | None = _int(None, -_MOST, _MOST, "fixes the text, whatever else is in the batch")
    repetition_penalty: float = _real(1.0, _TINY, _HUGE, "divides seen tokens' logits", "penalty")
    frequency_penalty: float = _real(0.0, -_HUGE, _HUGE, "subtracted for each use", "penalty")
    presence_penalty: float = _real(0.0, -_HUGE, _HUGE, "subtracted once after a use", "penalty")
    logit_bias: Mapping[int, float] = _option(
        None, "biases", "added to the logits of these ids; -inf bans one", _read_biases
    )
    allowed_token_ids: Sequence[int] | None = _ids(None, "no other id is drawn")
    suppress_tokens: Sequence[int] = _ids((), "these ids are never drawn")
    max_tokens: int | None = _int(
        16, 0, None, "the most new tokens, or None; unset, a chat or a constraint runs to its end"
    )
    min_tokens: int = _int(
        0, 0, None, "within this many tokens, only a constraint that can take no more ends the text"
    )
    stop: str | Sequence[str] = _texts(
        (), limits.STOPS, "the text ends before the first of these to appear"
    )
    stop_token_ids: Sequence[int] = _ids((), "ids that end the text, besides the model's own")
    ignore_eos: bool = _flag(False, "go on past the model's end tokens")
    logprobs: int | None = _int(None, 0, 1024, "score each new token, and this many likeliest ids")
    prompt_logprobs: int | None = _int(
        None, 0, 1024, "the same for the prompt, but its first token"
    )
    prompt_logprobs_from: int | None = _int(
        None, 0, None, "score the prompt only from this token on, so the cache can serve the rest"
    )
    n: int = _int(1, 1, 4096, "the number of completions; the first is the one that 1 gives")
    json_schema: Mapping[str, Any] | str | None = _option(
        None, "schema", "write JSON that fits this schema", _read_schema
    )
    regex: str | None = _option(None, "text", "write text that matches this", _read_text)
    choices: Sequence[str] | None = _texts(None, limits.CHOICES, "write one of these")
    bad_words: str | Sequence[str] = _texts(
        (), limits.BAD_WORDS, "never write these, in any tokens"
    )
    no_repeat_ngram_size: int = _int(0, 0, _MOST, "if positive, no run of this many occurs twice")
    skip_special_tokens: bool = _flag(True, "leave special tokens out of the text")
    include_stop_str_in_output: bool = _flag(False, "keep the stop string or token in the text")
    cache_salt: str | None = _option(
        None, "text", "share cached prefixes only with requests that give the same", _read_text
    )

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            if not is_unset(value := getattr(self, name)):
                object.__setattr__(self, name, option.read(name, value))
        if self.prompt_logprobs is None and self.prompt_logprobs_from is not None:
            object.__setattr__(self, "prompt_logprobs", 0)
        if self.max_tokens is not None and not is_unset(self.max_tokens):
            check_int("max_tokens", self.max_tokens, int(self.prompt_logprobs is None))
            check_int("min_tokens", self.min_tokens, 0, self.max_tokens)
        if len(given := [name for name in _CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"give one of {', '.join(_CONSTRAINTS)}, got {' and '.join(given)}")

    @property
    def is_constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in _CONSTRAINTS)


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(SamplingParams)}
PER_ROW = {
    kind: [name for name, option in OPTIONS.items() if option.use and option.kind is kind]
    for kind in (float, int)
}
# With the value that turns each off.
PENALTIES = {n: getattr(SamplingParams, n) for n, each in OPTIONS.items() if each.use == "penalty"}
SamplingParams.__doc__ = f"{(SamplingParams.__doc__ or '').rstrip()}\n" + "".join(
    f"        {name}: {option.help}\n" for name, option in OPTIONS.items()
)
