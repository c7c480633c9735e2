"""Reads the calls of tools that a model writes."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._fields import Function

_FORCED = re.compile(r'(?:\[|, )?\{"name": "([^"]+)", "arguments": ')
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# Qwen3.5's template shows the model these as Python prints them.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


def forced_calls(text: str) -> tuple[list[Call], str]:
    """The whole calls in a text that follows `Tools.schema`, and the start of one that was cut."""
    calls, end = [], 0
    with contextlib.suppress(ValueError, RecursionError):
        while head := _FORCED.match(text, end):
            _, last = json.JSONDecoder().raw_decode(text, head.end())
            calls.append(Call(head[1], text[head.end() : last]))
            end = last + len("}")
    return calls, text[end:].lstrip("], ")


def tagged_call(text: str, offered: Mapping[str, Function]) -> Call | None:
    """The call that stands between the tags, if that is a call of a function that is offered."""
    try:
        if function := _FUNCTION.fullmatch(text.strip()):
            name, arguments = function[1], _parameters(function[2], offered[function[1]])
        else:
            call = json.loads(text, strict=False)  # models leave raw line breaks in strings
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if name in offered and isinstance(arguments, dict):
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return Call(name, written.encode(errors="backslashreplace").decode())
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    return None


def ends_inside_a_value(text: str) -> bool:
    """Then a closing tag that follows is a part of the value."""
    if text.lstrip().startswith("<"):
        return text.rfind("<parameter=") > max(map(text.rfind, ["</parameter>", "</function>"]))
    return re.sub(r"\\.", "", text).count('"') % 2 == 1


def _parameters(text: str, function: Function) -> dict[str, Any]:
    schemas, values, end = (function.parameters or {}).get("properties"), {}, 0
    while found := _PARAMETER.match(text, end):
        schema = schemas.get(found[1]) if isinstance(schemas, dict) else None
        values[found[1]], end = _value(found[2], _types(schema)), found.end()
    if text[end:].strip():
        raise ValueError("not a parameter")
    return values


def _value(text: str, types: list[Any]) -> Any:
    """This form has no quotes, so only the schema tells the number 7 from the string "7"."""
    literal = _CONSTANTS.get(text.strip(), text.strip())
    if "string" not in types or (literal == "null" and "null" in types):
        with contextlib.suppress(ValueError):
            return json.loads(literal)
    return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type")
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return [*(own if isinstance(own, list) else [own]), *(t for o in options for t in _types(o))]
