"""How large an input may be. docs/generation.md lists these, and a test holds it to them.

Each is checked before the time or the memory is spent.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_CHARS_A_VALUE = 16


class LimitError(ValueError):
    """An input is too large."""


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, name: str, amount: float) -> None:
        if amount > self.most:
            raise LimitError(f"{name} is past the limit of {self.most:,} {self.unit}")

    def check_data(self, name: str, data: object) -> int:
        """Measures nested lists and dicts, even if they hold themselves or one list many times."""
        size, level, depth = 0, [data], 0
        while level:
            NESTING.check(name, depth)
            inner: list[object] = []
            for value in level:
                if isinstance(value, str | bytes):
                    size += len(value)
                elif isinstance(value, list | tuple):
                    self.check(name, size := size + _CHARS_A_VALUE * len(value))
                    inner += value
                elif isinstance(value, Mapping):
                    self.check(name, size := size + _CHARS_A_VALUE * 2 * len(value))
                    inner += [*value, *value.values()]
            self.check(name, size)
            level, depth = inner, depth + 1
        return size


NESTING = Limit(100, "levels of nesting")
IDS = Limit(2**20, "ids")
STOPS = Limit(1024, "stop strings")
BAD_WORDS = Limit(10_000, "bad words")
PHRASE = Limit(1024, "characters in a stop string or a bad word")
CHOICES = Limit(50_000, "choices")

# llguidance's time and memory grow with the square of most of these, and its stack with references.
CONSTRAINT = Limit(2**21, "characters in a constraint")
REGEX = Limit(2**18, "characters of regex")
REGEX_OPERATORS = Limit(2048, "repeats and classes of regex")
PROPERTIES = Limit(5000, "properties in a schema")
OPTIONAL_PROPERTIES = Limit(1000, "optional properties in one object")
COUNTED_PROPERTIES = Limit(100, "optional properties under minProperties or maxProperties")
PATTERN_PROPERTIES = Limit(64, "patternProperties")
PATTERN_PAIRS = Limit(5000, "pairs of a name and one of patternProperties")
VISITS = Limit(200_000, "schemas that references and combinations lead to")
REFERENCES = Limit(1500, "levels of references")
DEMANDED = Limit(100_000, "bytes, repeats or items that a constraint demands")
MULTIPLES = Limit(200_000, "in the digits of multipleOf")

MESSAGES = Limit(10_000, "messages")
CONVERSATION = Limit(2**22, "characters in a conversation")
TEMPLATE = Limit(2**17, "characters in a chat template")
TEMPLATE_NUMBER = Limit(4096, "bits in a template's number")
TEMPLATE_LARGEST = Limit(2**24, "characters in what a template makes")
# A template gets each of the next three again for each so many characters that it is given.
CHARS_FOR_MORE_TIME = 20_000
TEMPLATE_VALUE = TEMPLATE_LARGEST._replace(most=2**18)
TEMPLATE_TOTAL = Limit(2**26, "characters in all that a template makes")
TEMPLATE_TIME = Limit(500, "ms of processor time")

# Far more than any context holds, with room for JSON's escapes and a line's other fields.
LINE = Limit(2**24, "characters in a line")
WHOLE_FILE = Limit(2**27, "characters in a file that is read whole")
