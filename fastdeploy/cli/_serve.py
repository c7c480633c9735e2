"""Serve a model over HTTP, in OpenAI's protocol."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence

from ._launch import Launch
from ._service import at_least, follow, load_service, service_parser
from ._terminal import tell

_KEY = "FASTDEPLOY_API_KEY"


def run(argv: Sequence[str]) -> None:
    arguments = _parse(argv)
    from .. import server  # --help should not wait for it

    launch = Launch(arguments.tensor_parallel_size)
    if not launch.is_first:
        return follow(arguments, launch)
    with server.listen(arguments.host, arguments.port) as listener:  # before a long load
        is_local = server.is_loopback(listener)
        if not is_local and arguments.api_key is None:
            tell(f"warning: anyone who can reach this machine can use the model. Set {_KEY}")
        hosts = arguments.allow_host if is_local or arguments.allow_host else None
        access = server.Access(arguments.api_key, arguments.allow_origin, hosts)
        service = load_service(arguments, launch, arguments.max_requests)
        service.model.warm_up()
        tell(f"serving {service.model.name} at {server.url_of(listener)}")
        server.serve(service, listener, access, arguments.shutdown_timeout)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = service_parser("serve", __doc__)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    add("--port", type=at_least(0), default=8000, help="default %(default)s; 0 is any free one")
    add("--api-key", metavar="KEY", default=os.environ.get(_KEY), help=f"default ${_KEY}")
    add(
        "--max-requests",
        type=at_least(1),
        default=256,
        metavar="N",
        help="how many may run or wait (default %(default)s)",
    )
    add(
        "--shutdown-timeout",
        type=at_least(0),
        default=25,  # Kubernetes kills after 30
        metavar="SECONDS",
        help="for open requests to finish after SIGTERM (default %(default)s)",
    )
    repeated = {"action": "append", "type": str.lower, "default": []}
    add("--allow-origin", metavar="URL", help="let this site's pages call", **repeated)  # type: ignore[arg-type]
    add("--allow-host", metavar="NAME", help="a Host that a proxy passes on", **repeated)  # type: ignore[arg-type]
    arguments = parser.parse_args(argv)
    # An empty one is what a shell makes of a variable that is not set.
    if arguments.api_key is not None and not re.fullmatch("[!-~]+", arguments.api_key):
        parser.error("the API key must be printable ASCII without spaces, and not empty")
    return arguments
