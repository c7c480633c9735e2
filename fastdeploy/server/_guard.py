"""Who may call: those who have the key, and no web page that was not named."""

from __future__ import annotations

import hashlib
import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ._errors import ApiError
from ._responses import error_response

_OPEN_PATHS = "/health", "/metrics"
# Nobody can point these at another machine first, and at this one once their page has loaded.
_FIXED_HOST = re.compile(r"localhost|\d+\.\d+\.\d+\.\d+|\[[0-9a-f:.]+\]")


@dataclass(frozen=True)
class Access:
    """`hosts` are the names by which it may be reached, besides addresses. None is any name."""

    key: str | None = field(repr=False)
    origins: Sequence[str]
    hosts: Sequence[str] | None


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope["path"], Headers(scope=scope))
        await (error_response(error) if error else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        access = self._access
        # CORS only hides the answer from a page. The work would still be done.
        origin = headers.get("origin")
        if origin is not None and {origin, "*"}.isdisjoint(access.origins):
            return ApiError(403, "a web page may call only from an origin of --allow-origin")
        host = re.sub(r":\d*$", "", headers.get("host", "localhost").lower())
        if not (access.hosts is None or host in access.hosts or _FIXED_HOST.fullmatch(host)):
            return ApiError(403, "the Host must be localhost, an address or a name of --allow-host")
        if access.key is not None and path not in _OPEN_PATHS:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (_are_equal(given.strip(), access.key) and scheme.lower() == "bearer"):
                return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return None


def _are_equal(given: str, key: str) -> bool:
    """By their digests, so that the time does not show even the key's length."""
    return hmac.compare_digest(*(hashlib.sha256(each.encode()).digest() for each in (given, key)))
