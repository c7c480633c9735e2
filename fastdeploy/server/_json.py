"""Reads a stranger's JSON in bounded time and memory, and writes JSON that any reader takes."""

from __future__ import annotations

import codecs
import json
import math
from typing import Any, TypeAlias

from pydantic_core import from_json

from ._errors import ApiError

Json: TypeAlias = dict[str, Any]

MOST_BYTES = 4 * 2**20
MOST_DEPTH = 64
# Each can begin a value, which takes some thirty times its bytes once it is parsed.
MOST_MARKS = 2**19


def check_size(num_bytes: int) -> None:
    if num_bytes > MOST_BYTES:
        raise ApiError(413, f"a request may have {MOST_BYTES:,} bytes at most")


def read_object(data: bytes) -> Json:
    """The parser refuses half a surrogate pair, and stops by itself at a depth of 200."""
    check_size(len(data))
    if sum(map(data.count, b",[{")) > MOST_MARKS:
        raise ApiError(400, f"a request may have {MOST_MARKS:,} commas and brackets at most")
    too_deep = ApiError(400, f"a request may be nested {MOST_DEPTH} deep at most")
    try:
        value = from_json(data.removeprefix(codecs.BOM_UTF8), cache_strings=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise ApiError(400, f"the request is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the request must be a JSON object")

    for name, field in value.items():
        level = [field]
        for _ in range(MOST_DEPTH):
            if any(isinstance(item, float) and not math.isfinite(item) for item in level):
                raise ApiError(400, f"{name} holds a number that is not finite", name)
            if not (nested := [item for item in level if isinstance(item, dict | list)]):
                break
            level = [x for item in nested for x in (item.values() if type(item) is dict else item)]
        else:
            raise too_deep
    return value


def encode(value: Json) -> bytes:
    """In ASCII, since some readers of events and of lines also break a line at U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
