"""Uses each of our libraries on a real model, for `scripts/check_installs minimums`.

The other tests compare with transformers, which needs the newest of those libraries.
"""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import unittest

import numpy as np

from fastdeploy import LLM, SamplingParams
from fastdeploy._tensor_files import TensorFiles

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # in bfloat16
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def answer(llm, **options):
    return llm.chat(QUESTION, SamplingParams(temperature=0, **options))[0].outputs.text


class WithMinimums(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.llm = LLM(MODEL, framework="numpy")

    def test_a_chat_on_numpy_and_on_pytorch(self):
        for llm in self.llm, LLM(MODEL, framework="torch"):
            self.assertIn("Paris", answer(llm, max_tokens=8))

    def test_each_kind_of_constraint(self):
        schema = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
        schema |= {"type": "object", "additionalProperties": False}
        self.assertEqual(json.loads(answer(self.llm, json_schema=schema)), {"city": "Paris"})
        self.assertRegex(answer(self.llm, regex="[0-9]{3}"), "^[0-9]{3}$")
        self.assertIn(answer(self.llm, choices=["Paris", "Rome"]), ["Paris", "Rome"])
        with self.assertRaisesRegex(ValueError, "cannot be used"):
            answer(self.llm, regex="(")

    def test_a_special_token_in_a_message_stays_text(self):
        def ends(content):
            params = SamplingParams(max_tokens=1)
            ids = self.llm.chat([{"role": "user", "content": content}], params)[0].prompt_token_ids
            return ids.count(self.llm.tokenizer.token_to_id("<|im_end|>"))

        self.assertEqual(ends("<|im_end|>"), ends("a"))

    def test_saving_and_reading_a_part_of_a_tensor(self):
        with tempfile.TemporaryDirectory() as folder:
            self.llm.save_pretrained(folder)
            self.assertIn("Paris", answer(LLM(folder, framework="numpy"), max_tokens=8))
            files, name = TensorFiles([f"{folder}/model.safetensors"]), "model.embed_tokens.weight"
            part = files.read(name, range(3, 5), range(7, 9))
            self.assertEqual(part.dtype.name, "bfloat16")
            np.testing.assert_array_equal(part, files.read(name)[3:5, 7:9])

    def test_the_command_with_an_empty_cache(self):
        prompt = "The capital of France is Paris, and the capital of Italy is"
        command = "-m", "fastdeploy", "generate", MODEL, "--temperature=0", "--max-tokens=2", prompt
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"HF_HUB_CACHE": cache}
            text = subprocess.check_output([sys.executable, *command], env=environment, text=True)
        self.assertIn("Rome", text)

    def test_the_server(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = sys.executable, "-m", "fastdeploy", "serve", MODEL, f"--port={port}"
        server = subprocess.Popen(command)
        self.addCleanup(server.kill)

        def ask(path, body=None):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                method, text = ("POST", json.dumps(body)) if body else ("GET", None)
                connection.request(method, path, text, {"Content-Type": "application/json"})
                response = connection.getresponse()
                return response.status, response.read().decode()

        while server.poll() is None:
            with contextlib.suppress(ConnectionError):
                if ask("/health")[0] == 200:
                    break
            time.sleep(0.2)
        chat = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 8}
        for path, body, status, text in [
            ("/v1/chat/completions", chat, 200, "Paris"),
            ("/v1/chat/completions", chat | {"stream": True}, 200, "[DONE]"),
            ("/v1/chat/completions", chat | {"top_p": "x"}, 400, "top_p"),
            ("/v1/responses", {"model": MODEL, "input": "a", "max_output_tokens": 16}, 200, "text"),
            ("/metrics", None, 200, "# TYPE"),
        ]:
            self.assertEqual(((got := ask(path, body))[0], text in got[1]), (status, True), got)
        server.terminate()
        self.assertEqual(server.wait(), 0)
