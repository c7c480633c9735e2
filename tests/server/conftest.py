import contextlib
import json

import pytest

from fastdeploy import LLM
from tests.engine.conftest import byte_tokenizer
from tests.models import oracle
from tests.server.running import Server

KEY = "sk-not-for-the-log"
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '<think>\n' if thinks }}"
)
WITH_TOOLS = "{{ tools | tojson if tools }}" + TURNS.replace(
    "CALLS",
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}",
)


def save_model(folder, template, *special):
    sizes = {"vocab_size": 264, "max_position_embeddings": 4096}
    oracle.random_model("llama", **sizes).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *special])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("served"), WITH_TOOLS)


@pytest.fixture(scope="session")
def llm(folder):
    return LLM(folder, framework="numpy")


@pytest.fixture(scope="package")
def shared_server(folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with contextlib.closing(Server(folder, log, "--max-num-batched-tokens=128")) as server:
        yield server


@pytest.fixture(scope="package")
def shared_strict_server(tmp_path_factory):
    """It has a key and little room, its template knows no tools, and <think> is a special token."""
    folder = tmp_path_factory.mktemp("strict")
    save_model(folder, TURNS.replace("CALLS", ""), "<think>", "</think>")
    (folder / "generation_config.json").write_text('{"max_length": 900, "eos_token_id": 0}')
    flags = "--max-requests=3", "--max-num-seqs=2", "--num-cache-tokens=1536"
    names = "--allow-origin=https://chat.example", "--allow-host=llm.example"
    with contextlib.closing(Server(folder, folder / "log", *flags, *names, key=KEY)) as server:
        yield server


def _left_idle_and_silent(server):
    yield server
    server.reset()
    assert len(server.log.read_text().splitlines()) == 1  # so no fault, prompt or key is in it


@pytest.fixture
def server(shared_server):
    yield from _left_idle_and_silent(shared_server)


@pytest.fixture
def strict_server(shared_strict_server):
    yield from _left_idle_and_silent(shared_strict_server)
