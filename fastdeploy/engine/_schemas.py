"""Readies a regex or a JSON schema for llguidance, or refuses it.

llguidance takes some that then exhaust its stack, or that lead a text to where it cannot end. It
also holds every number as a float, and writes only those that fit in int64.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any, TypeAlias
from urllib.parse import unquote

from .. import _input_limits as limits

Schema: TypeAlias = dict[str, Any]

_DATA = "const", "enum", "default", "examples", "required"
_BY_NAME = "properties", "patternProperties", "$defs", "definitions", "dependentSchemas"
_COUNTS = "minProperties", "maxProperties"
_SOME_NAME = {"type": "object", "additionalProperties": False, "minProperties": 1}
_PAIRS_A_TRIAL = 32  # take as long as a trial with no names
_OPERATOR = re.compile(r"(?<!\()\?|[*+{[]|\\[pPdDsSwW]|[(|](?=[|)])")
_LARGEST, _SMALLEST = 2**63 - 1024, 1e-30  # bounds that it takes
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def check_regexes(regexes: Iterable[str]) -> None:
    limits.REGEX.check("it", len(joined := "".join(regexes)))
    # An escaped sign is plain text.
    joined = re.sub(r"\\\W", "_", joined)
    limits.REGEX_OPERATORS.check("it", len(_OPERATOR.findall(joined)))
    for least in re.findall(r"(?<!\\[xuU])\{(\d+)", joined):
        limits.DEMANDED.check("it", float(least))


def prepared(text: str, can_start: Callable[[Schema], bool]) -> Schema:
    """`can_start` tells whether an object of some schema can get as far as its first name."""
    root = json.loads(text)
    limits.CONSTRAINT.check_data("it", root)
    if not isinstance(root, dict):
        raise ValueError("a schema must be a JSON object")
    parts = [schema for schema, _ in _walk(root)]
    _check_sizes(parts)
    _check_references(root)
    _check_objects(root, parts, can_start)
    for schema in parts:
        _fit_numbers(schema)
    return root


def _walk(value: Any, level: int = 0) -> Iterator[tuple[Schema, int]]:
    """Every object that may be a schema, since a reference can point under any keyword."""
    pending = [(value, level)]
    while pending:
        value, level = pending.pop()
        if isinstance(value, list):
            pending += [(item, level) for item in value]
        elif isinstance(value, dict):
            yield value, level
            for key, inner in value.items():
                if key in _BY_NAME and isinstance(inner, dict):
                    inner = list(inner.values())
                if key not in _DATA:
                    pending.append((inner, level + 1))


def _get(schema: Schema, key: str, kind: type) -> Any:
    """A keyword of the wrong type is left for llguidance to report."""
    return value if isinstance(value := schema.get(key), kind) else kind()


def _required(schema: Schema) -> set[str]:
    return {name for name in _get(schema, "required", list) if isinstance(name, str)}


def _names(schema: Schema) -> set[str]:
    return {*_get(schema, "properties", dict), *_required(schema)}


def _num_optional(schema: Schema) -> int:
    return len(_names(schema) - _required(schema))


def _check_sizes(parts: list[Schema]) -> None:
    limits.PROPERTIES.check("it", sum(len(_names(schema)) for schema in parts))
    limits.OPTIONAL_PROPERTIES.check("it", max(map(_num_optional, parts)))
    patterns = {pattern for s in parts for pattern in _get(s, "patternProperties", dict)}
    limits.PATTERN_PROPERTIES.check("it", len(patterns))
    check_regexes(patterns | {_get(schema, "pattern", str) for schema in parts})
    limits.DEMANDED.check("it", max(_get(schema, "minItems", int) for schema in parts))
    steps = {step for s in parts if type(step := s.get("multipleOf")) in (int, float)}
    digits = (Decimal(str(step)).as_tuple().digits for step in steps)
    limits.MULTIPLES.check("it", sum(int("".join(map(str, each)) or 0) for each in digits))


def _target(root: Schema, reference: str) -> Any:
    """None for anything but a pointer into this schema."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    value: Any = root
    try:
        for key in unquote(reference).split("/")[1:]:
            key = key.replace("~1", "/").replace("~0", "~")
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def _counted(groups: Iterable[list[Schema]]) -> Iterator[list[Schema]]:
    """Many references can lead to one large schema."""
    count = 0
    for group in groups:
        limits.VISITS.check("it", count := count + len(group))
        yield group


def _check_references(root: Schema) -> None:
    """llguidance follows each reference once, from within the schemas that lead to it."""
    uses = [(_get(s, "$ref", str), level) for s, level in _walk(root) if "$ref" in s]
    if any("$id" in s or "id" in s for s, level in _walk(root) if level):
        # These change what a reference means, so each may lead somewhere new.
        return limits.REFERENCES.check("it", sum(level for _, level in uses))
    levels = dict(sorted(uses))  # the deepest use of each
    targets = {reference: _target(root, reference) for reference in levels}
    contents = _counted([schema for schema, _ in _walk(target)] for target in targets.values())
    leading_on = (
        reference
        for reference, inside in zip(targets, contents, strict=True)
        if targets[reference] is None or any("$ref" in schema for schema in inside)
    )
    limits.REFERENCES.check("it", sum(levels[reference] for reference in leading_on))

    endless = set(targets)
    while ending := {each for each in endless if _can_end(targets[each], endless)}:
        endless -= ending
    if endless:
        raise ValueError(f"no JSON fits {min(endless)}, since it must hold itself without end")


def _can_end(schema: Any, endless: set[str]) -> bool:
    """Whether some value fits without one of the endless references."""
    if not isinstance(schema, dict):
        return True
    properties = _get(schema, "properties", dict)
    items = [*_get(schema, "prefixItems", list), schema.get("items")]
    inside = {
        "object": [properties.get(name) for name in _required(schema)],
        "array": items[: _get(schema, "minItems", int)],
    }
    types = _get(schema, "type", list) or [schema.get("type")]
    # Each of these lists needs one option that ends, and an option needs all of its schemas to.
    needs = [[inside.get(str(kind), []) for kind in types], [_get(schema, "allOf", list)]]
    needs += [[[each] for each in _get(schema, key, list)] or [[]] for key in ("anyOf", "oneOf")]
    return _get(schema, "$ref", str) not in endless and all(
        any(all(_can_end(each, endless) for each in option) for option in options)
        for options in needs
    )


def _merged(root: Schema, schema: Schema) -> list[Schema]:
    """The schema, and those that may speak of the same value."""
    found, pending = {}, [schema]
    while pending:
        if isinstance(each := pending.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            pending += [s for key in ("allOf", "anyOf", "oneOf") for s in _get(each, key, list)]
            pending.append(_target(root, _get(each, "$ref", str)))
    return list(found.values())


def _check_objects(root: Schema, parts: list[Schema], can_start: Callable[[Schema], bool]) -> None:
    if all(schema.keys().isdisjoint(["patternProperties", *_COUNTS]) for schema in parts):
        return
    trials, counted = set(), {}
    for group in _counted(_merged(root, schema) for schema in parts):
        if all(schema.get("additionalProperties", True) is True for schema in group):
            continue
        if any(key in schema for schema in group for key in _COUNTS):
            optional = {id(schema): n for schema in group if (n := _num_optional(schema))}
            counted[frozenset(optional)] = sum(optional.values())
        if names := frozenset().union(*map(_names, group)):
            patterns = (p for schema in group for p in _get(schema, "patternProperties", dict))
            trials |= {(pattern, names) for pattern in patterns if "$" in pattern}
    limits.COUNTED_PROPERTIES.check("it", math.hypot(*counted.values()))  # each costs its square
    limits.PATTERN_PAIRS.check("it", sum(max(len(names), _PAIRS_A_TRIAL) for _, names in trials))
    # If `properties` uses up a pattern's names, the comma before one more leads nowhere.
    for pattern, names in trials:
        trial = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: {}}}
        if not can_start(_SOME_NAME | trial):
            raise ValueError(
                f"{pattern!r} in patternProperties allows no name that properties lacks: "
                "move its schema there"
            )


def _fit_numbers(schema: Schema) -> None:
    """Bounds move inward, so whatever is written still fits the schema as it was given."""
    for key, inward in _INWARD.items():
        if not isinstance(bound := schema.get(key), int | float) or isinstance(bound, bool):
            continue
        if bound * inward > _LARGEST:
            raise ValueError(f"{key} is {bound}, but only numbers that fit int64 can be written")
        near = float(min(max(bound, -_LARGEST), _LARGEST))
        if 0 < abs(near) < _SMALLEST:
            near = math.copysign(_SMALLEST, near) if near * inward > 0 else 0.0
        elif near * inward < bound * inward:
            near = math.nextafter(near, inward * math.inf)
        schema[key] = int(near) if abs(near) >= 2**53 else near  # it reads long floats inexactly
    for value in [schema.get("const"), *_get(schema, "enum", list)]:
        if type(value) is int and (abs(value) > 2**63 or min(float(value), 2**63 - 1) != value):
            raise ValueError(f"{value} has too many digits to be written exactly: make it a string")
