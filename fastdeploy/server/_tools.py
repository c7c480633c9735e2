"""The tools that a reply may call, and the schema that forces a call."""

from __future__ import annotations

import json

from ._errors import bad_field
from ._fields import ChatRequest, Tool
from ._json import Json

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tools:
    """
    Attributes:
        offered: The functions that may be called, by name.
        are_forced: Whether the reply must be calls, in the form of `schema()`.
    """

    def __init__(self, request: ChatRequest) -> None:
        self.offered = {tool.function.name: tool.function for tool in request.tools}
        choice, self.are_parallel = request.tool_choice, request.parallel_tool_calls
        self.are_forced = choice not in ("none", "auto")
        if len(self.offered) < len(request.tools):
            raise bad_field("tools", "has two functions of one name")
        if isinstance(choice, Tool):
            if (name := choice.function.name) not in self.offered:
                raise bad_field("tool_choice", f"names {name}, which is not in tools")
            self.offered, self.are_parallel = {name: self.offered[name]}, False
        elif choice == "none":
            self.offered = {}
        elif self.are_forced and not self.offered:
            raise bad_field("tool_choice", "requires a call, but there are no tools")

    def schema(self) -> Json:
        calls = []
        for number, (name, function) in enumerate(self.offered.items()):
            # With an $id, a reference inside the parameters still starts from them.
            arguments: Json = {"$id": f"urn:tool:{number}", "type": "object"}
            arguments |= function.parameters or _NO_PARAMETERS
            fields = {"name": {"const": name}, "arguments": arguments}
            calls.append(_NO_PARAMETERS | {"properties": fields, "required": list(fields)})
        if self.are_parallel:
            return {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
        return {"anyOf": calls}

    def described_in(self, messages: list[Json]) -> list[Json]:
        """For a template that knows no tools. Some know no system message either."""
        if not self.offered:
            return messages
        functions = (each.model_dump(exclude_defaults=True) for each in self.offered.values())
        text = "\n".join(["Answer in JSON, with a call from these:", *map(_as_text, functions)])
        return _with_user_text(messages, text)


def without_calls(messages: list[Json]) -> list[Json]:
    """Earlier calls and their results as ordinary turns, for a template that knows no tools."""
    plain: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            plain = _with_user_text(plain, f"The call returned: {_text_of(message)}")
        elif calls := message.get("tool_calls"):
            lines = [_text_of(message), *(_call_as_text(**call["function"]) for call in calls)]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, lines))})
        else:
            plain.append(message)
    return plain


def _with_user_text(messages: list[Json], text: str) -> list[Json]:
    """Some templates refuse two turns of the user's in a row."""
    if messages and (last := messages[-1])["role"] == "user":
        return [*messages[:-1], last | {"content": f"{_text_of(last)}\n\n{text}"}]
    return [*messages, {"role": "user", "content": text}]


def _text_of(message: Json) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _call_as_text(name: str, arguments: str | Json) -> str:
    text = arguments if isinstance(arguments, str) else _as_text(arguments)
    return f'{{"name": {_as_text(name)}, "arguments": {text}}}'


def _as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
