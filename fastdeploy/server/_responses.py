"""JSON and errors as HTTP responses."""

from __future__ import annotations

from starlette.responses import Response

from ._errors import ApiError
from ._json import Json, encode

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Json, status: int = 200) -> Response:
    return Response(encode(body), status, _HEADERS.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status)
