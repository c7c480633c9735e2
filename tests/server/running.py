"""A server in a process of its own, and ways to call it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
from openai.types import ErrorObject
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# It would go on for thousands of steps.
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
PATIENCE = 120  # seconds; only a hang reaches it


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def error_in(body):
    """Checks an error's shape, and that it shows nothing of the machine."""
    error = ErrorObject.model_validate(body["error"], strict=True)
    assert not re.search(r"Traceback|\.py\b|/tmp/|site-packages", error.message)
    return error


def events_of(response):
    lines = (line.removeprefix(b"data: ").strip() for line in response if line.strip())
    return (json.loads(line) for line in lines if line != b"[DONE]")


class Remote:
    def __init__(self, port, key=None):
        self.port, self._headers = port, {"Authorization": f"Bearer {key}"} if key else {}
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=PATIENCE,
        )

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="tiny", messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **fields)

    def send(self, path, body=None, headers=(), method=None, window=None):
        """Returns the open connection, whose response has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        if window:
            connection.sock = socket.socket()
            connection.sock.settimeout(PATIENCE)
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
            connection.sock.connect(("127.0.0.1", self.port))
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, self._headers | dict(headers))
        return connection

    def call(self, *request, **options):
        with contextlib.closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            response.data = response.read()
        return response

    def refusal(self, *request, **options):
        response = self.call(*request, **options)
        return response.status, error_in(json.loads(response.data))

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics").data.decode())
        return {
            "".join([each.name.removeprefix("fastdeploy_"), *each.labels.values()]): each.value
            for family in families
            for each in family.samples
        }

    def wait_for(self, **values):
        return eventually(lambda: values.items() <= (found := self.metrics()).items() and found)

    def wait_until_idle(self):
        gauges = "requests_open", "requests_running", "requests_waiting", "cache_blocks_used"
        return self.wait_for(**dict.fromkeys(gauges, 0))


def port_in(log, process):
    def find():
        text = log.read_text() if log.exists() else ""
        assert process.poll() is None, text
        return re.search(r"serving tiny at http://[\d.]+:(\d+)/v1", text)

    return int(eventually(find)[1])


class Server(Remote):
    def __init__(self, folder, log, *flags, key=None):
        command = [sys.executable, "-m", "tests.server.host", "serve", folder, "--port=0"]
        environment = os.environ | {"FASTDEPLOY_NUM_THREADS": "1"}
        self.log = log
        with open(log, "w") as errors:
            self.process = subprocess.Popen(
                [*command, "--served-model-name=tiny", "--framework=numpy", *flags],
                cwd=ROOT,
                env=environment | ({"FASTDEPLOY_API_KEY": key} if key else {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        super().__init__(port_in(log, self.process), key)

    def control(self, *command):
        """Calls a method of `host.Controls`."""
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def run_steps(self, count):
        """Returns once it has run them, and waits to run another."""
        self.control("allow", count)
        eventually(lambda: self.control("is_held"))

    def reset(self):
        for name in "allow", "write", "slow_down":
            self.control(name, None)
        self.control("wait_for_bodies", PATIENCE)
        self.wait_until_idle()

    def close(self):
        self.client.close()
        self.process.kill()
        self.process.communicate()
