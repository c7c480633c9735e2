"""The listening socket, and the life of the HTTP server."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import signal
import socket

import uvicorn

from ._app import make_app
from ._endpoint import PATIENCE_SECONDS
from ._guard import Access
from ._service import Service

_SECONDS_FOR_LAST_ERRORS = 2
# Past the 60 seconds of common proxies, which would otherwise reuse a connection as it closes.
_IDLE_CONNECTION_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host} at port {port}: {error}") from None
    # Connections inherit these. A token leaves at once, and a peer that takes nothing is dropped.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, PATIENCE_SECONDS * 1000)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def serve(service: Service, listener: socket.socket, access: Access, grace_seconds: int) -> None:
    """Until SIGTERM or Ctrl-C. Requests that are open then have `grace_seconds` to finish."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            why = "the server is shutting down"
            asyncio.get_running_loop().call_later(grace_seconds, service.close, 503, why)
            await super().shutdown(sockets)

    server = Server(
        uvicorn.Config(
            make_app(service, access),
            lifespan="off",
            http="h11",  # httptools would take a header of any length
            ws="none",
            log_level="warning",
            access_log=False,  # a query may hold a key
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=grace_seconds + _SECONDS_FOR_LAST_ERRORS,
        )
    )

    async def run() -> None:
        async with service.running():
            await server.serve([listener])

    # Uvicorn raises the signal again when it is done, which would kill us before the engine stops.
    signal.signal(signal.SIGTERM, server.handle_exit)
    gc.freeze()  # or each full collection would stall all clients to visit a framework's objects
    asyncio.run(run())
    if service.has_failed:
        raise RuntimeError("the engine failed while it was serving")
