"""Splits a reply into reasoning, content and calls. How its text is cut up changes nothing."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field

from ._calls import Call, ends_inside_a_value, forced_calls, tagged_call
from ._json import Json
from ._tools import Tools

THINK, END_THINK, _CALL, _END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
TAGS = {THINK, END_THINK, _CALL, _END_CALL}


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Json] = field(default_factory=list)


class Reply:
    """Each state is a method, which takes what it can of the held text. White space next to a tag
    is dropped, and a reply without tags is its own content."""

    def __init__(self, tools: Tools, is_thinking: bool) -> None:
        self._tools, self.num_calls = tools, 0
        self._state = self._in_thought if is_thinking else self._at_start
        if tools.are_forced:
            self._state = self._in_forced_calls
        self._held, self._follows_a_tag = "", is_thinking
        self._opening, self._searched = "", 0  # of the call that is open
        self._parts, self._is_last = Parts(), False

    def add(self, text: str, is_last: bool) -> Parts:
        self._held += text
        self._parts, self._is_last, before = Parts(), is_last, None
        while self._state != before:
            before = self._state
            before()
        return self._parts

    def _at_start(self) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._follows_a_tag = start.removeprefix(THINK), True
            self._state = self._in_thought
        elif self._is_last or not THINK.startswith(start):
            self._state = self._in_content

    def _in_thought(self) -> None:
        text, tag = self._take_until(END_THINK)
        self._parts.reasoning += text
        if tag:
            self._state, self._follows_a_tag = self._in_content, True

    def _in_content(self) -> None:
        text, self._opening = self._take_until(_CALL if self._tools.offered else None)
        self._parts.content += text
        if self._opening:
            self._state, self._searched = self._in_call, 0

    def _in_call(self) -> None:
        """What turns out to be no call is content, tags and all."""
        held = self._held
        while (end := held.find(_END_CALL, self._searched)) >= 0:
            if not ends_inside_a_value(held[:end]):
                break
            self._searched = end + 1
        else:
            if not self._is_last:
                return
            end = len(held)  # a model may end its turn without the closing tag
        after = end + len(_END_CALL)
        if call := tagged_call(held[:end], self._tools.offered):
            self._add_call(call)
        else:
            self._parts.content += self._opening + held[:after]
        self._state, self._held, self._follows_a_tag = self._in_content, held[after:], bool(call)

    def _in_forced_calls(self) -> None:
        if self._is_last:
            calls, self._parts.content = forced_calls(self._held)
            for call in calls:
                self._add_call(call)

    def _add_call(self, call: Call) -> None:
        if self._tools.are_parallel or not self.num_calls:
            self.num_calls += 1
            name = f"call_{uuid.uuid4().hex[:24]}"
            self._parts.calls.append({"id": name, "type": "function", "function": call._asdict()})

    def _take_until(self, tag: str | None) -> tuple[str, str]:
        """The text that is surely before the tag, and the tag with its space if it has come."""
        held = self._held.lstrip() if self._follows_a_tag else self._held
        self._follows_a_tag &= not held
        end = after = len(held)
        if tag and tag in held:
            end, after = len(held[: held.index(tag)].rstrip()), held.index(tag) + len(tag)
        elif tag and not self._is_last:
            begun = next(size for size in range(len(tag), -1, -1) if held.endswith(tag[:size]))
            end = after = len(held[: len(held) - begun].rstrip())
        self._held = held[after:]
        return held[:end], held[end:after]
