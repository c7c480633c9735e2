"""Conversations become the text and the ids that transformers makes of them."""

import copy
import dataclasses
import enum
from unittest import mock

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers import AutoTokenizer

from fastdeploy.checkpoints import ChatTemplate, Checkpoint
from tests.models.test_tokenizer import llama_2, write

HI = [{"role": "user", "content": "Hi"}]
CHAT = [
    {"role": "system", "content": "Be <brief> & {{ kind }}."},
    {"role": "user", "content": " 世界 in  12 words?\n"},
    {"role": "assistant", "content": "Hello the ", "reasoning": "Hm", "tool_calls": None},
]
TOOLS = [{"type": "function", "function": {"name": "é<b>", "description": "a & 'b'"}}]
TEMPLATE = """\
{{ bos_token }}{{ strftime_now("%Y") | length }}{{ tool_token }}{{ mood }}
{% set seen = namespace(count=0) %}
{% if tools is not none %}{{ tools | tojson }}{{ tools[0] | tojson(indent=1) }}{% endif %}
{% for message in messages %}
    {% if message.role == "system" and documents %}{% continue %}{% endif %}
    {% if loop.index > 9 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% if "tool_calls" in message %}{{ dict(calls=message.tool_calls) }}{% endif %}
    {% generation %}
[{{ message.role }}] {{ message.reasoning_content }}|{{ message.content | trim }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}[assistant {{ seen.count }}]{% endif %}
"""


def assert_same(model, messages, template=None, **kwargs):
    checkpoint, theirs = Checkpoint(model), AutoTokenizer.from_pretrained(model)
    options = {"add_generation_prompt": "continue_final_message" not in kwargs} | kwargs
    before = copy.deepcopy(messages)
    text = checkpoint.chat_template().render(messages, template, kwargs)
    assert messages == before
    options["chat_template"] = template
    assert text == theirs.apply_chat_template(messages, tokenize=False, **options)
    ids = checkpoint.tokenizer.encode(text, add_special_tokens=False).ids
    assert ids == theirs.apply_chat_template(messages, **options)["input_ids"]
    return ids


def folder_with(folder, template):
    settings = {"tokenizer_class": "LlamaTokenizer", "tool_token": "<t>", "chat_template": template}
    return write(folder, llama_2(), tokenizer_config=settings)


@pytest.mark.parametrize("kwargs", [{}, {"continue_final_message": True}], ids=str)
def test_a_real_template(kwargs):
    assert_same("HuggingFaceTB/SmolLM2-135M-Instruct", CHAT[1:], **kwargs)


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"add_generation_prompt": False, "mood": "calm", "eos_token": "."},
        {"tools": TOOLS, "documents": [{"title": "a", "text": "b"}]},
        {"continue_final_message": True},
        {"continue_final_message": "reasoning_content"},
    ],
    ids=range(5),
)
def test_what_templates_are_given(kwargs, tmp_path):
    assert_same(folder_with(tmp_path, TEMPLATE), CHAT, **kwargs)


def test_one_start_token(tmp_path):
    ids = assert_same(folder_with(tmp_path, TEMPLATE), HI)
    assert Checkpoint(tmp_path).tokenizer.encode("Hi").ids[0] == ids[0] == 1
    assert ids.count(1) == 1


def test_messages_as_clients_make_them(tmp_path):
    role = enum.Enum("Role", {"USER": "user"}, type=str).USER
    message = dataclasses.make_dataclass("Message", ["role", "content"])(role, "Hi")
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    assert_same(folder_with(tmp_path, TEMPLATE), (message, call))
    parts = [{"role": "user", "content": [{"text": "a"}, {"text": "b "}]}]
    template = "{% for part in messages[0].content %}{{ part.text }};{% endfor %}"
    assert_same(tmp_path, parts, template, continue_final_message=True)


def test_which_template_is_chosen(tmp_path):
    def check(*names):
        results = [assert_same(tmp_path, HI), assert_same(tmp_path, HI, tools=TOOLS)]
        results += [assert_same(tmp_path, HI, name) for name in (*names, "{{ 'mine' }}")]
        tokenizer = Checkpoint(tmp_path).tokenizer
        return [tokenizer.decode(ids).rstrip("+") for ids in results]

    names, sign = ("default", "tool_use", "rag"), "{{ '+' if tools }}"
    folder_with(tmp_path, [{"name": name, "template": name + sign} for name in names])
    assert check("rag") == [*names, "mine"]
    (tmp_path / "chat_template.jinja").write_bytes(f"a\r\nfile{sign}\r\n".encode())
    assert check() == ["a\nfile", "a\nfile", "mine"]
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools" + sign)
    assert check("tool_use") == ["a\nfile", "tools", "tools", "mine"]


def test_a_template_is_compiled_once():
    template, real = ChatTemplate({"default": "{{ 'once' }}"}, {}), ImmutableSandboxedEnvironment
    with mock.patch.object(real, "compile", autospec=True, side_effect=real.compile) as compile:
        assert [template.render(HI) for _ in range(3)] == ["once"] * 3
    assert compile.call_count == 1


def test_a_missing_or_damaged_template(tmp_path):
    for template, message in [
        (None, "has no chat template"),
        ([{"name": "rag", "template": "a"}], "no default chat template: name one of rag"),
        ([{"name": "default"}], "chat_template must be text"),
        (7, "chat_template must be text"),
    ]:
        with pytest.raises(ValueError, match=message):
            Checkpoint(folder_with(tmp_path, template)).chat_template().render(HI)
    (tmp_path / "chat_template.jinja").write_bytes(b"\xff")
    with pytest.raises(ValueError, match=r"chat_template\.jinja is not utf-8"):
        Checkpoint(tmp_path).chat_template()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("a\n{% if %}", "line 2 of the chat template is not valid Jinja"),
        ("{{ raise_exception('No system role') }}", "refused the conversation: No system role"),
        ("{{ messages[0].content + 1 }}", "failed: TypeError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "failed: RecursionError"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ namespace(_a=1) }}", "SecurityError"),
        ("{% set n = namespace() %}{% set n._a = 1 %}", "SecurityError"),
        ("template.jinja", "neither Jinja text nor the name"),
    ],
    ids=range(9),
)
def test_a_template_that_fails(template, message):
    with pytest.raises(ValueError, match=message):
        ChatTemplate({}, {}).render(HI, template)


@pytest.mark.parametrize(
    ("messages", "kwargs", "error", "message"),
    [
        ("Hi", None, TypeError, "must be a list of messages, got 'Hi'"),
        (HI[0], None, TypeError, "must be a list of messages"),
        ([], None, ValueError, "has no message"),
        (["Hi"], None, TypeError, 'must have a "role"'),
        ([{"content": "Hi"}], None, ValueError, 'text as its "role"'),
        ([{"role": "user", "text": "Hi"}], None, ValueError, 'needs a "content"'),
        ([{"role": "user", "content": 5}], None, TypeError, "must be text or a list"),
        ([{"role": "user", "content": b"Hi"}], None, TypeError, "takes only text.* got b'Hi'"),
        (HI, ["a"], TypeError, "must map names to values"),
        (HI, {"messages": HI}, ValueError, "cannot be given as a variable"),
        (HI, {"tools": TOOLS[0]}, TypeError, "tools must be a list of dicts"),
        (HI, {"tools": [int]}, TypeError, "takes only text"),
        (HI, {"continue_final_message": True, "add_generation_prompt": 1}, ValueError, "not both"),
        (HI, {"continue_final_message": True}, ValueError, "leaves out the message"),
        (HI, {"continue_final_message": "thinking"}, ValueError, 'no text as "thinking"'),
    ],
    ids=range(15),
)
def test_a_malformed_conversation(messages, kwargs, error, message):
    with pytest.raises(error, match=message):
        ChatTemplate({"default": "a"}, {}).render(messages, kwargs=kwargs)
