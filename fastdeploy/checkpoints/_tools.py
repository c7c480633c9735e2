"""Describes a Python function to a chat template, in the words and the order of transformers."""

from __future__ import annotations

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

_SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_TYPES = _SCALARS | {list: "array", tuple: "array", dict: "object"}
_HEADING = re.compile("(Args|Returns|Raises):")
_ARGUMENT = re.compile(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)")
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def schema_of_tool(function: Callable[..., Any]) -> dict[str, Any]:
    """It needs type hints, and a docstring in Google's style that describes each argument."""
    try:
        return {"type": "function", "function": _describe(function)}
    except (NameError, TypeError, ValueError) as error:
        raise ValueError(f"the tool {function.__name__} cannot be described: {error}") from None


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    if not (docstring := inspect.getdoc(function)):
        raise ValueError("it has no docstring")
    summary, *rest = map(str.rstrip, _HEADING.split(docstring))
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    hints, meanings = typing.get_type_hints(function), _arguments(sections.get("Args", ""))

    properties, required = {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints and name in ("self", "cls"):
            continue
        if name not in hints or name not in meanings:
            raise ValueError(f"its argument {name} needs a type hint, and a line under Args:")
        properties[name] = _schema(hints[name]) | _meaning(meanings[name])
        if parameter.default is parameter.empty:
            required.append(name)
    parameters = {"type": "object", "properties": properties}
    described = {
        "name": function.__name__,
        "description": summary.strip(),
        "parameters": parameters | ({"required": required} if required else {}),
    }
    try:
        returned = _schema(hints["return"])
    except (KeyError, TypeError):  # the model never writes one, so the tool works without
        return described
    if "Returns" in sections:
        returned["description"] = sections["Returns"].strip()
    return described | {"return": returned}


def _arguments(section: str) -> dict[str, str]:
    """A line that is indented further goes on with the argument before it."""
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    indent = len(section)
    for line in section.splitlines():
        if (start := _ARGUMENT.fullmatch(line)) and len(start[1]) <= indent:
            indent, line = len(start[1]), start[3]
            current = lines[start[2]] = []
        current.append(line.strip())
    return {name: " ".join(filter(None, parts)) for name, parts in lines.items()}


def _meaning(text: str) -> dict[str, Any]:
    if not (choices := _CHOICES.search(text)):
        return {"description": text}
    values = [each.strip() if isinstance(each, str) else each for each in json.loads(choices[1])]
    return {"enum": values, "description": text[: choices.start()].strip()}


def _schema(hint: Any) -> dict[str, Any]:
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Any:
        return {}
    if kind is typing.Literal:
        return _one_of(inner)
    if isinstance(kind, enum.EnumMeta):
        return _one_of([member.value for member in kind.__members__.values()])  # type: ignore[var-annotated]
    if kind in (typing.Union, types.UnionType):
        return _union(inner)
    if kind not in _TYPES:
        raise TypeError(f"JSON has no type for {hint!r}, so give the tool's schema as a dict")
    schema: dict[str, Any] = {"type": _TYPES[kind]}
    if inner and kind is dict:
        schema["additionalProperties"] = _schema(inner[-1])
    elif inner and (kind is list or inner[-1] is ...):
        schema["items"] = _schema(inner[0])
    elif inner:
        schema["prefixItems"] = list(map(_schema, inner))
    return schema


def _one_of(values: Sequence[Any]) -> dict[str, Any]:
    if not values or not all(type(value) in _SCALARS for value in values):
        raise TypeError(f"a choice must be among texts and numbers, got {values!r}")
    names = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
    return {"type": names if names[1:] else names[0], "enum": list(dict.fromkeys(values))}


def _union(hints: Sequence[Any]) -> dict[str, Any]:
    schemas = [_schema(hint) for hint in hints if hint is not type(None)]
    schema = {"anyOf": schemas} if schemas[1:] else schemas[0]
    if all(list(each) == ["type"] for each in schemas):
        names = sorted({each["type"] for each in schemas})
        schema = {"type": names if names[1:] else names[0]}
    return schema | ({"nullable": True} if type(None) in hints else {})
