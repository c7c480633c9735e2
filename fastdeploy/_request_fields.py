"""Values that a file of prompts and a request to the server write in the same way."""

from __future__ import annotations

import reprlib
from typing import Any


def whole_number(value: Any) -> Any:
    """Tables and some languages write ints as floats. A long one has lost digits, and stays so."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def schema_of_format(given: Any) -> dict[str, Any] | None:
    """Of OpenAI's `response_format`. A schema in any other place would be silently ignored."""
    fields = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else None
    match fields:
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ValueError(
        'response_format must have only the type "text" or "json_object", or else "json_schema" '
        f'with a "schema" in its "json_schema", got {reprlib.repr(given)}'
    )
