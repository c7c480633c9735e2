"""Models from a mirror of the hub that serves files, and answers 404 when asked to list them."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from fastdeploy import LLM
from fastdeploy.checkpoints import Checkpoint
from tests.engine.conftest import byte_tokenizer
from tests.models import oracle

COMMIT, CHAT = "a" * 40, [{"role": "user", "content": "x"}]


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if "/resolve/" in self.path:
            self.server.asked.append(self.path)
        revision, _, name = self.path.removeprefix("/some/model/resolve/").partition("/")
        is_known, path = revision in ("main", "v2", COMMIT), self.server.folder / name
        data = path.read_bytes() if is_known and path.is_file() else b""
        self.send_response(200 if data else 404)
        if is_known and (data or self.server.explains):
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header(*("ETag", hashlib.sha1(data).hexdigest()) if data else _MISSING)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


_MISSING = "X-Error-Code", "EntryNotFound"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.folder, server.asked, server.explains = tmp_path / "model", [], True
    oracle.shared_model("llama").save_pretrained(server.folder, max_shard_size="30KB")
    byte_tokenizer().save(str(server.folder / "tokenizer.json"))
    (server.folder / "chat_template.jinja").write_text("{{ 'a' }}")
    (server.folder / "additional_chat_templates").mkdir()
    for name, text in ("tool_use", "{{ 'b' }}{{ tools[0].name }}"), ("rag", "{{ 'c' }}"):
        (server.folder / f"additional_chat_templates/{name}.jinja").write_text(text)

    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def test_files_are_fetched_by_name_from_one_commit(mirror):
    llm = LLM("some/model", revision="v2", framework="numpy")
    assert {path.split("/")[4] for path in mirror.asked if "/config.json" not in path} == {COMMIT}
    options = [{}, {"chat_template_kwargs": {"tools": [{"name": "f"}]}}, {"chat_template": "rag"}]
    prompts = [llm.tokenizer.decode(llm.chat_prompt(CHAT, **each)) for each in options]
    assert prompts == ["a", "bf", "c"]
    with pytest.raises(ValueError, match="is neither Jinja text nor the name"):
        llm.chat_prompt(CHAT, chat_template="typo")

    mirror.asked.clear()
    LLM("some/model", revision="v2", framework="numpy")
    assert mirror.asked == ["/some/model/resolve/v2/config.json"]


def test_a_cached_model_loads_offline_but_half_of_one_does_not(mirror, tmp_path, monkeypatch):
    folder = Checkpoint("some/model").folder
    Checkpoint("some/model").tensors()
    shutil.rmtree(folder.parents[1] / ".no_exist")  # as other programs leave the cache
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert LLM("some/model", framework="numpy").chat_prompt(CHAT)
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    with pytest.raises(OSError, match="the hub did not supply it"):
        Checkpoint("some/model")


def test_what_the_mirror_lacks_is_named(mirror):
    with pytest.raises(OSError, match="did not supply its revision 'v3'"):
        Checkpoint("some/model", "v3")
    (shard := max(mirror.folder.glob("*.safetensors"))).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {shard.name}"):
        Checkpoint("some/model").tensors()


def test_a_mirror_that_answers_with_a_bare_404(mirror):
    mirror.explains = False
    assert LLM("some/model", framework="numpy").chat_prompt(CHAT)
