"""Turns a conversation into the text that a model was trained to continue."""

from __future__ import annotations

import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateSyntaxError

from .. import _input_limits as limits
from ._jinja import RefusalError, compile_template
from ._messages import REASONING, adapt, checked_message
from ._sandbox import render
from ._tools import schema_of_tool

# Put after a message that is to be continued, to find its end in the text. The last space shows
# whether the template trims messages.
_END_MARK = "FASTDEPLOY_END_OF_MESSAGE "


class ChatTemplate:
    """A checkpoint's chat templates. Most have one, named "default", and base models have none.

    Args:
        sources: Jinja templates by name.
        special_tokens: Variables for the templates, such as `bos_token`.
        fetch: Gives the template of a name that `sources` lacks, or None.
    """

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        fetch: Callable[[str], str | None] | None = None,
    ) -> None:
        self._sources, self._fetch = dict(sources), fetch
        self._special_tokens = dict(special_tokens)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        template: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        mark: Callable[[str], str] = str,
    ) -> str:
        """The prompt's text. It holds its special tokens, so encode it without adding any.

        Args:
            messages: Each has a "role" and, as a rule, a "content".
            template: Jinja text, or the name of one of the checkpoint's templates.
            kwargs: More variables for the template, such as `tools` and `documents`. The text ends
                by opening the assistant's turn, unless `add_generation_prompt` is false.
                With `continue_final_message` it ends inside the last message.
            mark: Is applied to each text in the messages and variables, but for special tokens.

        Raises:
            TypeError, ValueError: If the conversation is malformed, or if the template is missing,
                is not valid, fails, refuses the conversation or would drop a part of it.
        """
        try:
            return self._render(_conversation(messages), template, _variables(kwargs), mark)
        except RecursionError:
            raise ValueError("the conversation or its variables are nested too deeply") from None

    def _render(
        self,
        conversation: list[dict[str, Any]],
        template: str | None,
        given: dict[str, Any],
        mark: Callable[[str], str],
    ) -> str:
        given |= {k: _mapped(v, mark) for k, v in given.items() if not k.endswith("_token")}
        continues = given.pop("continue_final_message", False)
        defaults = {"tools": None, "documents": None, "add_generation_prompt": not continues}
        variables = {**self._special_tokens, **defaults, **given}
        source = self._choose(template, has_tools=variables["tools"] is not None)
        limits.TEMPLATE.check("the chat template", len(source))
        adapt(conversation, lambda messages: _trial(source, variables | {"messages": messages}))
        variables["messages"] = conversation = _mapped(conversation, mark)
        _refuse_to_drop(source, variables)
        if not continues:
            return _run(source, variables)
        if variables["add_generation_prompt"]:
            raise ValueError("give continue_final_message or add_generation_prompt, not both")
        _mark_end(conversation[-1], continues if isinstance(continues, str) else "content")
        text, end, rest = _run(source, variables).rpartition(_END_MARK.rstrip())
        if not end:
            raise ValueError("the chat template leaves out the message that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def _choose(self, template: str | None, has_tools: bool) -> str:
        names = ", ".join(sorted(self._sources)) or "none"
        if template is None:
            template = "tool_use" if has_tools and "tool_use" in self._sources else "default"
            if not self._sources:
                raise ValueError(
                    "the checkpoint has no chat template, so it is probably not a chat model: "
                    "give a template, or use raw text"
                )
            if template not in self._sources:
                raise ValueError(
                    f"the checkpoint has no default chat template: name one of {names}"
                )
        if not isinstance(template, str):
            raise TypeError(f"a chat template must be text, got {reprlib.repr(template)}")
        # A mistyped name or a file's path is valid Jinja, and would become the whole prompt.
        if template not in self._sources and "{{" not in template and "{%" not in template:
            if self._fetch and (fetched := self._fetch(template)):
                return self._sources.setdefault(template, fetched)
            raise ValueError(
                f"the chat template {reprlib.repr(template)} is neither Jinja text nor the name of "
                f"one of the checkpoint's ({names})"
            )
        return self._sources.get(template, template)


def _run(source: str, variables: Mapping[str, Any]) -> str:
    try:
        return render(compile_template(source), variables)
    except TemplateSyntaxError as error:
        raise ValueError(
            f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
        ) from None
    except RefusalError as error:
        raise ValueError(f"the chat template refused the conversation: {error}") from None
    except limits.LimitError as error:
        raise limits.LimitError(f"the chat template was stopped: {error}") from None
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the chat template failed: {type(error).__name__}: {error}") from None


def _trial(source: str, variables: Mapping[str, Any]) -> str | None:
    try:
        return _run(source, variables)
    except limits.LimitError:
        raise
    except ValueError:
        return None


def _refuse_to_drop(source: str, variables: dict[str, Any]) -> None:
    """A template that knows no tools or documents would silently write the prompt without them."""
    messages = variables["messages"]
    without: dict[str, dict[str, Any]] = {
        name: {name: None} for name in ("tools", "documents") if variables[name]
    }
    if any(message.get("tool_calls") for message in messages):
        rest = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        without["tool_calls"] = {"messages": rest}
    for name, changes in without.items():
        if _run(source, variables) == _trial(source, variables | changes):
            raise ValueError(
                f"the chat template ignores {name}, so the model would never see them: "
                "give a template that writes them, or put them in a message"
            )


def _mapped(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_mapped(key, function): _mapped(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mapped(item, function) for item in value)
    return function(value) if isinstance(value, str) else value


def _conversation(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple):
        raise TypeError(f"a conversation must be a list of messages, got {reprlib.repr(messages)}")
    if not messages:
        raise ValueError("the conversation has no message")
    limits.MESSAGES.check("the conversation", len(messages))
    limits.CONVERSATION.check_data("the conversation", messages)
    return [checked_message(_plain(message)) for message in messages]


def _variables(kwargs: object) -> dict[str, Any]:
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise TypeError(
            f"a chat template's variables must map names to values, got {reprlib.repr(kwargs)}"
        )
    if "messages" in kwargs:
        raise ValueError('"messages" is the conversation, and cannot be given as a variable too')
    if isinstance(tools := kwargs.get("tools"), list | tuple):
        tools = [schema_of_tool(tool) if inspect.isroutine(tool) else tool for tool in tools]
        kwargs = {**kwargs, "tools": tools}
    limits.CONVERSATION.check_data("what the chat template is given", kwargs)
    variables = _plain(kwargs)
    for name in "tools", "documents":
        listed = [] if variables.get(name) is None else variables[name]
        if not isinstance(listed, list | tuple) or not all(isinstance(x, dict) for x in listed):
            raise TypeError(f"{name} must be a list of dicts, got {reprlib.repr(listed)}")
    return variables


def _plain(value: Any) -> Any:
    """A copy made of JSON's types. The sandbox would let a template call an object's methods."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # of an enum, the value and not the name
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):  # pydantic's models, which OpenAI's client returns
        return _plain(value.model_dump())
    raise TypeError(
        f"a chat template takes only text, numbers, lists and dicts, got {reprlib.repr(value)}"
    )


def _mark_end(message: dict[str, Any], key: str) -> None:
    if isinstance(parts := message.get(key), list | tuple):
        texts = [part for part in parts if isinstance(part, dict) and "text" in part]
        if texts:
            message, key = texts[-1], "text"
    if not isinstance(text := message.get(key), str):
        raise ValueError(f'the last message has no text as "{key}" to continue')
    for name in REASONING if key in REASONING else [key]:
        if message.get(name) == text:
            message[name] = text + _END_MARK
