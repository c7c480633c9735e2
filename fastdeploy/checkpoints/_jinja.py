"""The dialect of Jinja that chat templates are written in."""

from __future__ import annotations

import datetime
import functools
import json
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.utils import Namespace

from ._sandbox import Sandbox


class RefusalError(TemplateError):
    """The template called `raise_exception`."""


@functools.lru_cache(maxsize=32)
def compile_template(source: str) -> Template:
    """A template is a stranger's code, so it runs in the sandbox."""
    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=_format_now, namespace=_PublicNamespace
    )
    return environment.bounded_template(source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only prints them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _PublicNamespace(Namespace):
    """Python itself looks up attributes with underscores, past the sandbox's checks."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a name in a namespace may not start with '_', got {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise RefusalError(str(message))


def _format_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
