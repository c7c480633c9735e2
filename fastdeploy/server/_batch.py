"""Runs lines in OpenAI's batch format."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from ._errors import ApiError, bad_field, for_client
from ._exchange import Exchange
from ._json import Json, read_object
from ._results import ID_PREFIX, Names, Results
from ._service import EXCHANGES, Service


def run_batch(
    service: Service,
    lines: Iterable[tuple[str, str]],
    results: Results,
    on_result: Callable[[Json], object],
) -> Counter[str]:
    """Returns how many lines were "answered", "failed" and "skipped".

    Args:
        lines: Each with a name such as "line 3". Only as many are read as the service has places.
    """
    counts = Counter[str]()

    async def work(missing: Iterator[tuple[Json, str, Json | ApiError]]) -> None:
        for result, name, request in missing:
            result |= await _outcome(service, request, name, result["id"])
            results.add(result)
            counts["failed" if result["error"] else "answered"] += 1
            on_result(result)

    def find_missing(seen: Names) -> Iterator[tuple[Json, str, Json | ApiError]]:
        for name, line in lines:
            data = line.encode(errors="surrogatepass")
            custom_id, request = _read_line(data, seen)
            # The same in every run, so that a line with no custom_id gets only one error.
            digest = hashlib.sha256(name.encode() + data).hexdigest()[:32]
            result = {"id": ID_PREFIX + digest, "custom_id": custom_id, "response": None}
            if results.has(result):
                counts["skipped"] += 1
            else:
                yield result, name, request

    async def run(missing: Iterator[tuple[Json, str, Json | ApiError]]) -> None:
        async with service.running():
            await asyncio.gather(*(work(missing) for _ in range(service.max_requests)))

    with contextlib.closing(Names()) as seen:
        asyncio.run(run(find_missing(seen)))
    return counts


def _read_line(data: bytes, seen: Names) -> tuple[str | None, Json | ApiError]:
    """Its custom_id, if it has one of its own, and its request or why that cannot be read."""
    request: Json | ApiError
    try:
        request = read_object(data)
        custom_id = request.get("custom_id")
    except ApiError as error:
        request, custom_id = error, _custom_id_in(data)
    if not isinstance(custom_id, str) or not custom_id:
        is_unread = isinstance(request, ApiError)
        return None, request if is_unread else bad_field("custom_id", "must be a string")
    if not seen.add(custom_id):
        return None, bad_field("custom_id", f"{reprlib.repr(custom_id)} is on an earlier line too")
    return custom_id, request


def _custom_id_in(data: bytes) -> object:
    """A line that is past a limit can still be told by its name."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        return json.loads(data.decode())["custom_id"]
    return None


async def _outcome(service: Service, request: Json | ApiError, name: str, result_id: str) -> Json:
    try:
        if isinstance(request, ApiError):
            raise request
        with service.job() as job:
            body = await job.whole(await service.read(lambda: _exchange(request, service)))
        status, fault = 200, None
    except Exception as raised:
        if service.refusal:  # no fault of the request's, which the next run should try again
            raise RuntimeError(service.refusal) from None
        error = for_client(raised)
        status, body = error.status, error.body
        fault = {"code": error.code or error.kind, "message": f"{name}: {error}"}
    response = {"status_code": status, "request_id": result_id, "body": body}
    return {"response": None if isinstance(request, ApiError) else response, "error": fault}


def _exchange(request: Json, service: Service) -> Exchange:
    url, body = request.get("url"), request.get("body")
    if request.get("method", "POST") != "POST":
        raise bad_field("method", "must be POST")
    if not isinstance(url, str) or url not in EXCHANGES:
        raise bad_field("url", f"must be {' or '.join(EXCHANGES)}")
    if not isinstance(body, dict):
        raise bad_field("body", "must be an object")
    if body.get("stream"):
        raise bad_field("stream", "cannot be true in a batch")
    return EXCHANGES[url](body, service.model)
