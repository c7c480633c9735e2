"""The routes."""

from __future__ import annotations

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ._endpoint import Endpoint
from ._errors import ApiError
from ._guard import Access, Guard
from ._responses import error_response, json_response
from ._service import EXCHANGES, Service


def make_app(service: Service, access: Access) -> ASGIApp:
    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [service.model.card]})

    async def model(request: Request) -> Response:
        service.model.check_name(request.path_params["name"])
        return json_response(service.model.card)

    async def health(request: Request) -> Response:
        if service.refusal:
            raise ApiError(503, service.refusal)
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        *(Route(path, Endpoint(service, path), methods=["POST"]) for path in EXCHANGES),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    app = Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    guarded = Guard(app, access)
    if not access.origins:
        return guarded
    # Outside the guard, since a browser's first question carries no key.
    anything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
    return CORSMiddleware(guarded, access.origins, **anything)  # type: ignore[arg-type]


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    assert isinstance(error, HTTPException)  # no such route, or not with this method
    message = f"{request.method} {request.scope['path']}: {error.detail}"
    response = error_response(ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
