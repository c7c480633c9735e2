"""Messages and tools as OpenAI's clients and transformers' users give them."""

import enum
import json
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from fastdeploy.checkpoints import ChatTemplate

EACH = "{%% for m in messages %%}<%s>{%% endfor %%}"
CALLS = "{%% for c in m.tool_calls %%}{%% set a = (c.function or c).arguments %%}%s{%% endfor %%}"


def render(template, messages, **kwargs):
    return ChatTemplate({"default": template}, {}).render(messages, kwargs=kwargs)


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("role", ["user", "system", "assistant", "tool"])
@pytest.mark.parametrize(
    "body",
    [
        "{{ m.role + m.content }}",
        "{{ m.content }}",
        "{{ m.content | trim }}",
        "{{ m.content.strip() }}",
        "{{ m.content | tojson }}",
        "{{ m.content if m.content is string }}",
        "{{ m.content if m.content is string else m.content[0].text }}",
    ],
    ids=range(7),
)
def test_parts_of_text_give_what_the_text_gives(body, role):
    for content, same in [
        ([text("Hi")], "Hi"),
        (text("Hi"), "Hi"),
        ([{"type": "input_text", "text": "a"}, text("b")], "a\nb"),
    ]:
        given, expected = ([{"role": role, "content": each}] for each in (content, same))
        assert render(EACH % body, given) == render(EACH % body, expected)


def test_a_template_that_reads_parts_gets_them():
    template = EACH % "{% for p in m.content if p.type == 'text' %}{{ p.text }};{% endfor %}"
    assert render(template, [{"role": "user", "content": [text("a"), "b"]}]) == "<a;b;>"
    data = [{"role": "tool", "content": [{"type": "rain", "mm": 3}]}]
    assert render(EACH % "{{ m.content | tojson }}", data) == '<[{"type": "rain", "mm": 3}]>'


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize(
    "part", [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "image"}, text(None), 5]
)
def test_a_part_that_is_not_text_is_refused(part, role):
    with pytest.raises(ValueError, match="reads only text"):
        render(EACH % "{{ m.content }}", [{"role": role, "content": [text("a"), part]}])


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("{{ a | tojson }}", '{"a": "é"}'),
        ("{{ a if a is string else a | tojson }}", '{"a": "é"}'),
        ("{% for k, v in a | items %}{{ k }}={{ v }}{% endfor %}", "a=é"),
        ("{{ '' + a }}", '{"a":"\\u00e9"}'),
        ("{{ a }}", '{"a":"\\u00e9"}'),
    ],
    ids=range(5),
)
def test_arguments_as_json_text_are_encoded_once(body, written):
    function = {"name": "f", "arguments": '{"a":"\\u00e9"}'}
    for call in function, {"type": "function", "function": function}:
        messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
        assert render(EACH % (CALLS % body), messages) == f"<{written}>"
    assert isinstance(function["arguments"], str)


def test_arguments_that_are_empty_or_cut():
    calls = [{"arguments": ""}, {"arguments": '{"a'}]
    template = EACH % "{{ m.tool_calls | map(attribute='arguments') | list | tojson }}"
    assert render(template, [{"role": "assistant", "tool_calls": calls}]) == '<[{}, "{\\"a"]>'


class Unit(enum.Enum):
    C, F = "c", 2


def weather(
    city: str,
    unit: Unit,
    days: list[int] | None = None,
    kind: Literal["a", "b"] = "a",
    extra: dict[str, Any] | tuple[int, float] | None = None,
    size: int | str = 1,
    drink: "str" = "tea",
) -> float:
    """Gives the weather.

    Over two paragraphs.

    Args:
        city (str): Its name,
            such as: Oslo

        unit: Of the temperature
        days:
            From today
        kind: A kind
        extra: More
        size: A size
        drink: To go with it (choices: ["tea", " coffee"])

    Returns:
        The temperature,
        or NaN.

    Raises:
        ValueError: Never.
    """


class Clock:
    def now(self) -> "Clock":
        """Gives the time."""


def test_functions_as_tools_are_described_as_in_transformers():
    tools = [weather, Clock().now, Clock.now]
    written = render("{{ tools | tojson }}", [{"role": "user", "content": ""}], tools=tools)
    assert written == json.dumps(list(map(get_json_schema, tools)))


def test_a_function_that_cannot_be_described():
    def untyped(a):
        """Args:
        a: A"""

    def unusual(a: Clock):
        """Args:
        a: A"""

    for tool, why in (lambda: 0, "no docstring"), (untyped, "a needs a type"), (unusual, "no type"):
        with pytest.raises(ValueError, match=f"the tool {tool.__name__} cannot .*{why}"):
            render("{{ tools }}", [{"role": "user", "content": ""}], tools=[tool])
