"""An input past a limit is refused in a few words, and one of a usual size is not."""

import itertools
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import pytest

from fastdeploy import LLM, SamplingParams, _input_limits
from fastdeploy.checkpoints import ChatTemplate
from fastdeploy.engine import _grammar

HI = [{"role": "user", "content": "Hi"}]


def nested(depth, width=1):
    return reduce(lambda inner, _: {"anyOf": [inner] * width}, range(depth), {})


def chain(count):
    def link(number):
        return {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{number}"}}}

    return link(0) | {"$defs": {str(n): link(n + 1) for n in range(count)} | {str(count): {}}}


def names(count, value, pattern="p{}"):
    return {pattern.format(number): value for number in range(count)}


@pytest.fixture(scope="module")
def llm(folder_of):
    return LLM(folder_of("llama"), framework="numpy")


SOME = {"additionalProperties": False, "minProperties": 1}
CLOSED = {"additionalProperties": False, "patternProperties": names(64, {}, "^x{}$")}
LARGE = {"$defs": {"a": {"anyOf": [{}] * 999}}, "anyOf": [{"$ref": "#/$defs/a"}] * 999}
OPTIONS = [
    ("json_schema", lambda: CLOSED | {"properties": names(999, {})}, "pairs of a name"),
    (
        "json_schema",
        lambda: {"properties": names(45, SOME | {"properties": names(99, {})})},
        "minProperties",
    ),
    ("json_schema", lambda: LARGE | SOME, "schemas that references"),
    ("json_schema", lambda: chain(1000), "levels of references"),
    ("json_schema", lambda: nested(600), "levels of nesting"),
    ("json_schema", lambda: '{"items":' * 600 + "{}" + "}" * 600, "levels of nesting"),
    ("json_schema", lambda: nested(40, 2), "characters in a constraint"),
    ("json_schema", lambda: {"properties": names(10_000, {})}, "properties in a schema"),
    ("json_schema", lambda: {"properties": names(1001, {})}, "optional properties"),
    ("json_schema", lambda: {"patternProperties": names(65, {})}, "patternProperties"),
    ("json_schema", lambda: {"allOf": [{"properties": names(999, {})}, SOME]}, "minProperties"),
    ("json_schema", lambda: {"pattern": "a?" * 20_000}, "repeats"),
    ("json_schema", lambda: {"multipleOf": 0.1000003}, "multipleOf"),
    ("regex", lambda: "a?" * 20_000, "repeats"),
    ("regex", lambda: "(a|)" * 20_000, "repeats"),
    ("regex", lambda: "a" * 10**6, "characters of regex"),
    ("regex", lambda: "[ab]c{1000000000}", "bytes, repeats"),
    ("regex", lambda: "(a{400}){400}", "bytes, repeats"),
    ("choices", lambda: map(str, itertools.count()), "choices"),
    ("choices", lambda: ["a" * 10**7], "characters in a constraint"),
    ("bad_words", lambda: "a" * 100_000, "characters in a stop string or a bad word"),
    ("bad_words", lambda: ["a"] * 10**6, "bad words"),
    ("stop", lambda: ["a"] * 1025, "stop strings"),
    ("stop_token_ids", lambda: range(10**9), "ids"),
]


@pytest.mark.parametrize(("option", "make", "unit"), OPTIONS, ids=range(len(OPTIONS)))
def test_options(llm, option, make, unit):
    with pytest.raises(ValueError, match=rf"^.{{,80}} past the limit of [\d,]+ [a-z ]*{unit}"):
        llm.stream("a", SamplingParams(**{option: make()}))


def test_large_options_that_people_bring(llm):
    words = [f"word{number}" for number in range(5000)]
    leaves = {"$defs": names(900, {"type": "null"})}
    leaves["properties"] = {name: {"$ref": f"#/$defs/{name}"} for name in leaves["$defs"]}
    for options in [
        {"json_schema": chain(700)},
        {"json_schema": leaves},
        {"json_schema": {"properties": names(20, SOME | {"properties": names(10, {})})}},
        {"regex": "|".join(words)},
        {"choices": words},
        {"bad_words": words, "stop": words[:1000]},
    ]:
        assert llm.generate("a", SamplingParams(max_tokens=2, **options))[0].outputs.token_ids


def test_threads_that_compile_at_once_do_not_undo_each_others_size_of_stack(monkeypatch):
    usual_sizes, set_size = [], threading.stack_size

    def watched(size):
        usual_sizes.append(usual := set_size(size))
        return usual

    monkeypatch.setattr(threading, "stack_size", watched)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(_grammar._on_a_deep_stack, [int] * 200))
    assert usual_sizes == [0, _grammar._STACK] * 200


def test_a_refusal_shows_no_backtrace_of_llguidance(llm, monkeypatch):
    monkeypatch.setattr(_input_limits, "COUNTED_PROPERTIES", _input_limits.PROPERTIES)
    schema = SOME | {"properties": names(220, {})}
    with pytest.raises(ValueError, match=r"cannot be used: it is too complex$"):
        llm.stream("a", SamplingParams(json_schema=schema))


def test_a_refusal_does_not_quote_a_long_constraint(llm):
    with pytest.raises(ValueError, match="cannot be used") as caught:
        llm.stream("a", SamplingParams(regex="a" * 99_999 + "("))
    assert len(str(caught.value)) < 400


DOUBLING = "{%% set n = namespace(a='a' * 999) %%}"
DOUBLING += "{%% for _ in range(99) %%}{%% set n.a = %s %%}{%% endfor %%}"
TEMPLATES = [
    "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}",
    "{% set a = 'a' * 10**5 %}{% for _ in range(9999) %}{{ a }}{% endfor %}",
    *(DOUBLING % step for step in ["n.a + n.a", "n.a ~ n.a", "[n.a, n.a]", "[n.a, n.a] | join"]),
    *(
        "{{ " + value + " }}"
        for value in [
            "'a' * 2 * 10**9",
            "10**9 * [1]",
            "9**99999999",
            "'a'.ljust(2 * 10**9)",
            "'a' | center(2000000000)",
            "'%2000000000d' % 1",
            "'%*d' % (2 * 10**9, 1)",
            "'{:>2000000000}'.format(1)",
            "('\n' * 10**5) | indent(10**5, blank=true)",
            "('a' * 10**5) | replace('a', 'b' * 10**5)",
            "range(999) | map('string') | join('b' * 200000)",
            "('b' * 200000).join(range(999) | map('string'))",
            "('a' * 10**5).translate({97: 'b' * 10**5})",
            "messages | tojson(indent=10**9)",
            "range(9999) | map('center', 50000) | list",
            "('ab ' * 5000000) | title",
            "([[1]] * 400000) | sum(start=[])",
            "[1] | batch(10**9, 0) | list",
        ]
    ),
    "{{ 1 }}" * 10**5,
    "{{ 'a' | center(260000) }}" * 300,
    "{% set a = 'a' * 260000 %}" + "".join(f"{{% set a{n} = a[1:] %}}" for n in range(300)),
    "{% set n = namespace(a=[]) %}{% for i in range(999) %}"
    "{% set n.a = n.a + ['a' * 200000 ~ i] %}{% endfor %}",
]


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_templates(template):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"the chat template .* past the limit"):
            ChatTemplate({}, {}).render(HI, template)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_conversations():
    template = ChatTemplate({"default": "{{ messages | map(attribute='content') | join }}"}, {})
    assert template.render(HI * 10_000) == "Hi" * 10_000
    for messages, variables, unit in [
        (HI * 10_001, None, "messages"),
        ([HI[0] | {"content": "a" * 10**7}], None, "characters"),
        (HI, {"tools": [nested(40, 2)]}, "characters"),
    ]:
        with pytest.raises(ValueError, match=f"past the limit of .* {unit}"):
            template.render(messages, kwargs=variables)


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs/generation.md").read_text()
    stated = re.findall(r"\d[\d,]*\d", page.partition("## Limits")[2].partition("\n## ")[0])
    limits = [each for each in vars(_input_limits).values() if isinstance(each, tuple)]
    assert f"{_input_limits.CHARS_FOR_MORE_TIME:,}" in stated
    assert len(limits) > 20 and {f"{limit.most:,}" for limit in limits} <= set(stated)


def test_a_template_that_builds_its_text_by_adding_takes_a_long_conversation():
    source = "{% set n = namespace(a='') %}{% for m in messages %}{% set n.a = n.a + m.content %}"
    template = ChatTemplate({"default": source + "{% endfor %}{{ n.a }}"}, {})
    assert template.render([HI[0] | {"content": "a" * 200}] * 2000) == "a" * 400_000
