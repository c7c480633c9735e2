"""A request for text over HTTP: reads it, writes its answer, and notices when its client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ._errors import ApiError, for_client
from ._job import Job
from ._json import Json, check_size, encode, read_object
from ._responses import error_response, json_response
from ._service import EXCHANGES, Service

PATIENCE_SECONDS = 60  # for a body to arrive, and for a client that reads nothing
_CLIENT_LEFT = 499  # as nginx counts it
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Endpoint:
    def __init__(self, service: Service, path: str) -> None:
        self._service, self._kind = service, EXCHANGES[path]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.job() as job:  # first, so that only those with a place send a body
                request = Request(scope, receive)
                body = await _read_body(request)
                answering = asyncio.ensure_future(self._answer(job, body, request, send))
                leaving = asyncio.ensure_future(receive())  # after the body, that is all it tells
                try:
                    await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                    status = answering.result() if answering.done() else _CLIENT_LEFT
                finally:
                    answering.cancel()
                    leaving.cancel()
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as fault:
            status = (error := for_client(fault)).status
            await error_response(error)(scope, receive, send)
        self._service.metrics.responses.labels(status).inc()

    async def _answer(self, job: Job, body: bytes, request: Request, send: Send) -> int:
        service = self._service
        exchange = await service.read(lambda: self._kind(read_object(body), service.model))
        if exchange.streams:
            return await _stream(job.chunks(exchange), send)
        await json_response(await job.whole(exchange))(request.scope, request.receive, send)
        return 200


async def _read_body(request: Request) -> bytes:
    async def read() -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            check_size(len(body))
        return bytes(body)

    check_size(int(request.headers.get("content-length", 0)))
    try:
        return await asyncio.wait_for(read(), PATIENCE_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(408, f"the body did not arrive in {PATIENCE_SECONDS} seconds") from None


async def _stream(groups: AsyncIterator[list[Json]], send: Send) -> int:
    """The response starts with the first token, so that an error before it has its own status."""

    async def write(*events: bytes, is_last: bool = False) -> None:
        body = b"".join(b"data: %s\n\n" % event for event in events)
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})

    chunks: list[Json] | None = await anext(groups)
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    try:
        while chunks is not None:
            await write(*map(encode, chunks))
            chunks = await anext(groups, None)
    except Exception as fault:
        await write(encode((error := for_client(fault)).body), b"[DONE]", is_last=True)
        return error.status
    await write(b"[DONE]", is_last=True)
    return 200
