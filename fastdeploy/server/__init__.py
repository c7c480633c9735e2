"""OpenAI's protocol over an `Engine`, for the commands `serve` and `batch`. Its code is not public.

    HTTP: guard -> app --+--> service -> job <--> driver -> engine
    a file: batch -------+       |
                        exchange: a chat or a completion

Start reading at `_service.py`.
"""

try:
    from ._batch import run_batch
    from ._driver import Driver
    from ._guard import Access
    from ._listener import is_loopback, listen, serve, url_of
    from ._model import ServedModel
    from ._results import Results
    from ._service import Service
except ModuleNotFoundError as error:
    raise ImportError(
        f"the server needs {error.name}. In the source folder of fastdeploy-ops run: "
        "pip install '.[serve]'"
    ) from error

__all__ = [
    "Access",
    "Driver",
    "Results",
    "ServedModel",
    "Service",
    "is_loopback",
    "listen",
    "run_batch",
    "serve",
    "url_of",
]
