"""Sorts the fields of a prompt's line into options, variables of the template, and the rest."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from .._request_fields import schema_of_format, whole_number
from ._options import request_options, with_int_keys

VARIABLES = "tools", "documents", "add_generation_prompt", "continue_final_message"
# What OpenAI, vLLM and transformers call our options.
_OTHER_NAMES = {
    **dict.fromkeys(["max_completion_tokens", "max_output_tokens", "max_new_tokens"], "max_tokens"),
    "response_format": "json_schema",
    "top_logprobs": "logprobs",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
}
# Those of theirs that change the text and that we lack, each with the value that does nothing.
_LACKING: dict[str, Any] = {
    **dict.fromkeys(["functions", "function_call", "reasoning_effort", "suffix", "chat_template"]),
    **dict.fromkeys(["guided_grammar", "structured_outputs"]),
    **dict.fromkeys(["best_of", "num_beams", "parallel_tool_calls"], 1),
    **dict.fromkeys(["echo", "use_beam_search"], 0),
    "tool_choice": "auto",
}


def kind_of(name: str) -> type | str | None:
    """As an option's. It is None for a field that is only given back."""
    if option := request_options().get(_OTHER_NAMES.get(name, name)):
        return option.kind
    if name in ("messages", "chat_template_kwargs", *VARIABLES):
        return "json"
    return name if name == "prompt" else None


def split_fields(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of `SamplingParams`, and the fields that are given back."""
    given = {name: value for name, value in fields.items() if _is_option(name, value)}
    for name, neutral in _LACKING.items():
        if fields.get(name) not in (None, "", neutral):
            raise ValueError(
                f"{name} = {reprlib.repr(fields[name])} is not supported. If it is your own "
                "field, rename it"
            )
    others = {name: value for name, value in fields.items() if name not in given}
    # A table that is saved as JSON has null in its empty cells.
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(given.get("logprobs"), bool) and given.pop("logprobs"):
        given.setdefault("top_logprobs", 0)
    if "response_format" in given:
        given["response_format"] = schema_of_format(given["response_format"])

    options: dict[str, Any] = {}
    for name, value in given.items():
        ours = _OTHER_NAMES.get(name, name)
        if value is not None and options.setdefault(ours, new := _typed(ours, value)) != new:
            raise ValueError(f"{name} and another field give different values for {ours}")
    return options, others


def _is_option(name: str, value: object) -> bool:
    """A list of log-probabilities is the result of an earlier run."""
    is_known = name in request_options() or name in _OTHER_NAMES
    return is_known and not (name.endswith("logprobs") and isinstance(value, list))


def _typed(name: str, value: Any) -> Any:
    kind = kind_of(name)
    if kind is bool and value not in (True, False):  # Python would take the text "false" for true
        raise ValueError(f"{name} must be true or false, got {reprlib.repr(value)}")
    if kind == "biases":
        if not isinstance(value, dict):
            raise ValueError(f"{name} must map ids to numbers, got {reprlib.repr(value)}")
        return with_int_keys(value)
    if kind == "ids" and isinstance(value, list):
        return list(map(whole_number, value))
    return whole_number(value) if kind is int else value
