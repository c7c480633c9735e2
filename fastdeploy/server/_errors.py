"""Errors in OpenAI's shape."""

from __future__ import annotations

import logging
import traceback
from typing import Any

log = logging.getLogger("fastdeploy.server")

_MOST_CHARS = 1000  # a message may quote a value of any length
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """`param` is the field that is at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_MOST_CHARS])
        self.status, self.param, self.code = status, param and param[:_MOST_CHARS], code

    @property
    def kind(self) -> str:
        other = "invalid_request_error" if self.status < 500 else "server_error"
        return _TYPES.get(self.status, other)

    @property
    def body(self) -> dict[str, Any]:
        fields = {"message": str(self), "type": self.kind, "param": self.param, "code": self.code}
        return {"error": fields}


def bad_field(name: str, fault: str) -> ApiError:
    return ApiError(400, f"{name} {fault}", name)


def for_client(error: Exception) -> ApiError:
    """A fault of our own is logged without its message, which could quote a prompt."""
    if isinstance(error, ApiError):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("a request failed with %s at:\n%s", type(error).__name__, frames)
    return ApiError(500, "the server failed on this request, and its log says where")
