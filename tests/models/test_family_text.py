"""Each family's kind of tokenizer and chat template gives transformers' ids.

The templates are written for this test. Each uses the parts of Jinja that its family's own needs.
"""

import functools
import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from fastdeploy.checkpoints import Checkpoint
from fastdeploy.checkpoints._families import FAMILIES, TEXT_MODELS
from tests.models import test_chat_template as chats
from tests.models import test_tokenizer as texts

WORDS = "It's नमस्ते 2024!\n\n  the cafe\u0301 (世界)"
TOOLS = [{"type": "function", "function": {"name": "é<b>", "parameters": {"z": 1, "a": "'"}}}]
CALL = {"type": "function", "function": {"name": "é<b>", "arguments": {"z": [1.5], "a": "<é>"}}}
CHAT = [
    {"role": "system", "content": "Be brief. /no_think"},
    {"role": "user", "content": f" {WORDS}\n"},
    {"role": "assistant", "content": "<think>\nHm\n</think>\n\nHello the world"},
    {"role": "user", "content": "And the 12?"},
]
WITH_A_CALL = [
    *CHAT,
    {"role": "assistant", "content": "", "reasoning_content": "So", "tool_calls": [CALL]},
    {"role": "tool", "content": "345"},
]

PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}{{ eos_token }}{% endfor %}"
)
ERNIE = """\
{%- set cls_token = cls_token if cls_token is defined else "<|begin_of_sentence|>" -%}
{{- cls_token -}}
{%- for m in messages -%}
    {%- if m["role"] == "assistant" -%}{{- "Assistant: " + m["content"] + sep_token -}}
    {%- else -%}{{- ("User: " if m["role"] == "user" else "") ~ m["content"] ~ "\\n" -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- "Assistant: " -}}{%- endif -%}
"""
LLAMA = """\
{{- bos_token }}
{%- if date is not defined %}{% set date = strftime_now("%Y")[:2] %}{% endif %}
{%- if messages[0].role == "system" %}
    {%- set system, messages = messages[0].content | trim, messages[1:] %}
{%- endif %}
{{- date ~ system }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}
{%- for m in messages %}
    {%- if "tool_calls" in m and m.tool_calls | length == 1 %}{{ m.tool_calls[0] | tojson }}
    {%- elif m.content is mapping %}{{ m.content | tojson }}
    {%- else %}{{ m.role + "\\n\\n" + m.content | trim }}{% endif %}<|eot_id|>
{%- endfor %}
"""
MISTRAL = """\
{%- set users = messages | selectattr("role", "equalto", "user") | list %}
{%- for m in messages | rejectattr("role", "in", ["system", "tool"]) %}
    {%- if (m.role == "user") != (loop.index0 % 2 == 0) %}{{ raise_exception("order") }}{% endif %}
    {%- if m == users[-1] and tools is not none %}
        {%- for key, value in tools[0].function.items() if key != "return" %}
            {{- key + (value if value is string else value | tojson) }}{{ ", " if not loop.last }}
        {%- endfor %}
    {%- endif %}
    {{- bos_token if loop.first }}
    {%- if m.role == "user" %}[INST] {{ m.content }}[/INST]
    {%- elif m.tool_calls is defined %}{{ (m.tool_calls[0].function | tojson)[:-1] }}
    {%- else %} {{ m.content | string | trim + eos_token }}{% endif %}
{%- endfor %}
"""
GEMMA = """\
{{ bos_token }}
{%- set prefix = messages[0].content + "\\n\\n" if messages[0].role == "system" else "" -%}
{%- for m in messages[1 if prefix else 0:] -%}
    {{ "<start_of_turn>" + {"assistant": "model"}.get(m.role, m.role) + "\\n" }}
    {{- prefix if loop.first else "" }}
    {%- if m.content is string -%}{{ m.content | trim }}
    {%- elif m.content is iterable -%}{{ m.content | map(attribute="text") | join }}{%- endif -%}
    {{ "<end_of_turn>\\n" }}
{%- endfor -%}
{{ "<start_of_turn>model\\n" if add_generation_prompt }}
"""
PHI = """\
{% for m in messages if m.content %}
{{ "<|" + m.role + "|>\\n" + m.content + "<|end|>" }}
{% endfor %}
{% if add_generation_prompt %}{{ "<|assistant|>\\n" }}{% else %}{{ eos_token }}{% endif %}
"""
QWEN = """\
{%- for tool in tools or [] %}{{ "\\n" }}{{ tool | tojson }}{% endfor %}
{%- set state = namespace(last_query=messages | length - 1, is_found=false) %}
{%- for m in messages[::-1] %}
    {%- if not state.is_found and m.role == "user" and not m.content.startswith("<tool>") %}
        {%- set state.is_found = true %}{% set state.last_query = loop.revindex0 %}
    {%- endif %}
{%- endfor %}
{%- macro arguments(call) %}
    {%- for name, value in call.arguments | items %}
        {{- name ~ "=" ~ (value | tojson | safe if value is not string else value) }}
    {%- endfor %}
{%- endmacro %}
{%- for m in messages %}
    {%- if m.role != "tool" or loop.previtem.role != "tool" %}<|im_start|>{{ m.role }}{% endif %}
    {%- if loop.index0 > state.last_query and m.reasoning_content is string %}
        {{- "<think>\\n" + m.reasoning_content.strip("\\n") + "\\n</think>" }}
    {%- endif %}
    {{- "\\n" + m.content.split("</think>")[-1].lstrip("\\n") }}
    {%- for call in m.tool_calls %}{{ arguments(call.function) }}{% endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
    {%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}
{%- endif %}
"""
SMOL = """\
{%- set thinks = enable_thinking | default(true) and "/no_think" not in messages[0].content -%}
{%- for tool in tools or [] %}{{ tool | string }}{% endfor -%}
{%- for m in messages -%}
    {%- set content = m.content.replace("/no_think", "").rstrip() -%}
    {%- generation -%}
        <|im_start|>{{ m.role }} {{ thinks }} {{ content }}{{ m.tool_calls }}<|im_end|>
    {%- endgeneration -%}
{%- endfor -%}
"""
GRANITE = """\
{%- set parts = namespace(system="") %}
{%- for each in (tools or []) + (documents or []) %}
    {%- set parts.system = parts.system + "\\n" + (each | tojson) %}
{%- endfor %}
{%- set opening %}<|start_of_role|>{% endset %}
{%- for m in messages %}
    {{- opening + m.role + "<|end_of_role|>" + m.content + (parts.system if loop.first else "") }}
    {{- m.tool_calls | map(attribute="function") | list | tojson if m.tool_calls }}
    {{- eos_token + "\\n" }}
{%- endfor %}
"""
# The tokens that each template writes. A tokenizer has the first as its end.
MARKS = {
    PLAIN: ["<|endoftext|>"],
    ERNIE: ["<|end_of_sentence|>", "<|begin_of_sentence|>"],
    LLAMA: ["<|eot_id|>"],
    MISTRAL: ["</s>", "[INST]", "[/INST]"],
    GEMMA: ["<end_of_turn>", "<start_of_turn>"],
    PHI: ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"],
    QWEN: ["<|im_end|>", "<|im_start|>", "<think>", "</think>"],
    SMOL: ["<|im_end|>", "<|im_start|>"],
    GRANITE: ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>"],
}


@functools.cache
def of_bytes():
    """Its merges cross every kind of boundary, so any other way to split a text shows."""
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([WORDS, *WORDS.split(), *texts.CORPUS], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Punctuation(), tokenizer.pre_tokenizer]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str()


def of_bytes_with_start():
    return texts.starting_with("<|endoftext|>", of_bytes())


of_pieces = texts.llama_2
# The kind of vocabulary, the class that its checkpoints name, and the template.
STYLES = {
    "gpt2": (of_bytes, None, PLAIN),
    "mamba2": (of_bytes, "GPTNeoXTokenizer", PLAIN),
    "nemotron_h": (of_bytes, "PreTrainedTokenizerFast", PLAIN),
    "llama": (of_bytes_with_start, "PreTrainedTokenizerFast", LLAMA),
    "ernie4_5": (of_pieces, "LlamaTokenizer", ERNIE),
    "ernie4_5_moe": (of_pieces, "LlamaTokenizer", ERNIE),
    "qwen2": (of_bytes, "Qwen2Tokenizer", QWEN),
    "qwen3": (of_bytes, "Qwen2Tokenizer", QWEN),
    "qwen3_moe": (of_bytes, "Qwen2Tokenizer", QWEN),
    "qwen3_next": (of_bytes, "Qwen2Tokenizer", QWEN),
    "qwen3_5": (of_bytes, "Qwen2Tokenizer", QWEN),
    "qwen3_5_text": (of_bytes, "Qwen3_5Tokenizer", QWEN),
    "falcon_h1": (of_bytes_with_start, "PreTrainedTokenizer", QWEN),
    "mistral": (of_pieces, "LlamaTokenizer", MISTRAL),
    "mixtral": (of_pieces, "LlamaTokenizer", MISTRAL),
    "ministral": (of_bytes_with_start, "LlamaTokenizer", MISTRAL),
    "gemma2": (of_pieces, "GemmaTokenizer", GEMMA),
    "gemma3": (of_pieces, "GemmaTokenizer", GEMMA),
    "gemma3_text": (of_pieces, "GemmaTokenizer", GEMMA),
    "phi3": (of_pieces, "LlamaTokenizer", PHI),
    "smollm3": (of_bytes, "PreTrainedTokenizerFast", SMOL),
    "granite": (of_bytes, "GPT2Tokenizer", GRANITE),
    "granitemoehybrid": (of_bytes, "GPT2Tokenizer", GRANITE),
}


def folder_of(kind, folder):
    pipeline, name, template = STYLES[kind]
    tokenizer, marks = Tokenizer.from_str(pipeline()), MARKS[template]
    # Phi-3's marks swallow the space after them, and Qwen's thoughts are kept in decoded text.
    flags = [{"rstrip": template == PHI, "special": "think" not in mark} for mark in marks]
    tokenizer.add_tokens(marks)
    saved = json.loads(tokenizer.to_str())
    added = {entry["content"]: entry for entry in saved["added_tokens"]}
    for mark, own in zip(marks, flags, strict=True):
        added[mark] |= own | {"normalized": False}
    settings = {
        "tokenizer_class": name,
        "eos_token": marks[0],
        "bos_token": tokenizer.id_to_token(1 if pipeline is of_pieces else 0),
    }
    settings |= {"sep_token": marks[0]} if template == ERNIE else {}
    config = {"model_type": kind} | ({"text_config": {}} if kind in TEXT_MODELS else {})
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    return texts.write(folder, json.dumps(saved), config=config, tokenizer_config=settings)


def test_every_family_has_a_style():
    assert STYLES.keys() == FAMILIES.keys() | TEXT_MODELS.keys()


@pytest.mark.parametrize("kind", STYLES)
def test_texts_and_chats(kind, tmp_path):
    folder, template = folder_of(kind, tmp_path), STYLES[kind][2]
    texts.assert_same(folder, [WORDS, " ".join(MARKS[template]) + " the", *texts.TEXTS])
    ids = chats.assert_same(folder, CHAT, enable_thinking=False)
    assert Checkpoint(folder).tokenizer.token_to_id(MARKS[template][0]) in ids
    if "tools" in template:
        chats.assert_same(folder, WITH_A_CALL, tools=TOOLS, add_generation_prompt=False)


def test_qwen3_5_splits_text_in_its_own_way(tmp_path):
    def ids_in(kind):
        return Checkpoint(folder_of(kind, tmp_path)).tokenizer.encode(WORDS).ids

    assert ids_in("qwen3_5") != ids_in("qwen3")
