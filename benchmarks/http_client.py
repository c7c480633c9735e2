"""Starts a server and calls it. OpenAI's client would take a good part of the server's cores."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Answer(NamedTuple):
    status: int
    events: list[Any]  # of a stream; otherwise the one body
    first_seconds: float  # until the first of them

    @property
    def text(self) -> str:
        return "".join(choice["text"] for event in self.events for choice in event["choices"])

    @property
    def num_tokens(self) -> int:
        return self.events[-1]["usage"]["completion_tokens"]


@contextlib.contextmanager
def started(command: Sequence[object]) -> Iterator[int]:
    """Gives its port, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log) as run,
    ):
        try:
            while run.poll() is None:
                with contextlib.suppress(ConnectionError):
                    if get(port, "/health")[0] == 200:
                        break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
            yield port
        finally:
            run.terminate()


def get(port: int, path: str) -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


async def stream(port: int, **fields: Any) -> Answer:
    """A completion, on a new connection. A stream that is cut short raises."""
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
        status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
        if status != 200:
            return Answer(status, [json.loads(await reader.readuntil(b"}}"))], 0)
        data = await reader.readuntil(b"data: ")
        first_seconds = time.perf_counter() - start
        while not data.endswith(b"\r\n0\r\n\r\n"):
            data += await reader.read(2**16) or await reader.readexactly(1)
    # Both servers keep an event within one chunk of HTTP.
    events = [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: {")]
    return Answer(status, events, first_seconds)
