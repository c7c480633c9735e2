"""Checks messages, and puts them in the form that a template reads.

OpenAI's clients send content as a list of parts, and a call's arguments as JSON text. Some
templates read those forms, and others would fail on them, drop them or print them wrongly. A trial
with marked words shows which kind a template is.
"""

from __future__ import annotations

import contextlib
import copy
import json
import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]
Trial: TypeAlias = Callable[[list[Message]], str | None]  # the text, or None if the template fails

# Names under which clients send a message's reasoning. Templates read the first two.
REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_TYPES = "text", "input_text", "output_text"
_TOOL_ROLES = "tool", "function", "ipython"
_WORD, _UNREAD = "FASTDEPLOY_WORD", "FASTDEPLOY_UNREAD"


def checked_message(given: object) -> Message:
    if not isinstance(given, dict):
        raise TypeError(f'a message must have a "role" and a "content", got {reprlib.repr(given)}')
    # Clients send None for what is absent, and a template would print it.
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise ValueError(f'a message needs text as its "role", got {reprlib.repr(given)}')
    # Only the assistant can do without words, as when it calls a tool.
    if "content" not in message and (message["role"] != "assistant" or len(message) == 1):
        raise ValueError(f'a message needs a "content", got {reprlib.repr(given)}')
    if not isinstance(content := message.get("content", ""), str | list | tuple | dict):
        raise TypeError(
            f'a message\'s "content" must be text or a list of parts, got {reprlib.repr(given)}'
        )
    if _looks_like_a_part(content):
        message["content"] = content = [content]
    if _has_parts(message):
        message["content"] = list(map(_text_part, content)) or ""
    if thoughts := [message[key] for key in REASONING if key in message]:
        message["reasoning_content"] = thoughts[0]
        message.setdefault("thinking", thoughts[0])
    return message


def adapt(messages: list[Message], trial: Trial) -> None:
    """Changes the messages in place."""
    if any(map(_has_parts, messages)) and not _reads_parts(messages, trial):
        for message in filter(_has_parts, messages):
            message["content"] = "\n".join(part["text"] for part in message["content"])
    if (calls := _calls_with_text(messages)) and _reads_objects(messages, trial):
        for call in calls:
            with contextlib.suppress(ValueError):  # a model may have written it so
                call["arguments"] = json.loads(call["arguments"].strip() or "{}")


def _looks_like_a_part(value: object) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and (kind in value or "text" in value)  # type: ignore[operator]


def _has_parts(message: Message) -> bool:
    """A tool's result may also be a list of data."""
    return isinstance(content := message.get("content"), list | tuple) and (
        message["role"] not in _TOOL_ROLES or any(map(_looks_like_a_part, content))
    )


def _text_part(given: object) -> dict[str, Any]:
    part = given if isinstance(given, dict) else {"text": given}
    if part.get("type", "text") not in _TEXT_TYPES or not isinstance(part.get("text"), str):
        raise ValueError(
            'the model reads only text, so a part must be {"type": "text", "text": ...}, '
            f"got {reprlib.repr(given)}"
        )
    return part | {"type": "text"}


def _reads_parts(messages: list[Message], trial: Trial) -> bool:
    """Whether it writes the text of every part, and nothing else of one."""
    messages = copy.deepcopy(messages)
    parts = [part for message in filter(_has_parts, messages) for part in message["content"]]
    for part in parts:
        part |= {"text": _WORD, _UNREAD: _UNREAD}
    text = trial(messages)
    return text is not None and text.count(_WORD) >= len(parts) and _UNREAD not in text


def _calls_with_text(messages: list[Message]) -> list[dict[str, Any]]:
    lists = (message.get("tool_calls") for message in messages)
    calls = (call for each in lists if isinstance(each, list | tuple) for call in each)
    functions = (call.get("function", call) for call in calls if isinstance(call, dict))
    return [f for f in functions if isinstance(f, dict) and isinstance(f.get("arguments"), str)]


def _reads_objects(messages: list[Message], trial: Trial) -> bool:
    """Whether it writes arguments that are a dict, and not in Python's form."""
    messages, arguments = copy.deepcopy(messages), {"name": _WORD}
    for call in _calls_with_text(messages):
        call["arguments"] = arguments
    text = trial(messages)
    return text is not None and _WORD in text and repr(arguments) not in text
