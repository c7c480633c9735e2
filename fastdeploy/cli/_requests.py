"""Checks prompts against a checkpoint before its weights are read, and runs them."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import re
import reprlib
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from ..checkpoints import Checkpoint, spec_of
from ..engine import LLM, RequestOutput, SamplingParams, StreamOutput
from ..engine.params import is_unset
from ..engine.prompts import PromptReader
from ._fields import VARIABLES, split_fields
from ._options import engine_options
from ._prompt_files import Entry

_AFTER_RAW_TEXT = 64  # tokens, by default


@dataclasses.dataclass(frozen=True)
class Request:
    entry: Entry
    ids: list[int]
    params: SamplingParams
    other_fields: dict[str, Any]  # of its line, to be given back
    names_its_limit: bool

    def failure(self, result: RequestOutput) -> str | None:
        """Why one of its texts failed, with our name for the prompt in place of its index."""
        cause = next((each.error for each in result.completions if each.error), None)
        if cause and (index := re.match(r"prompts\[\d+\]", cause)):
            return self.entry.name + cause[index.end() :]
        return cause and f"{self.entry.name}: {cause}"

    def unasked_cut(self, result: RequestOutput) -> str | None:
        """What cut one of its texts short, unless that was a limit that the user gave."""
        for completion in result.completions:
            if completion.finish_reason != "length":
                continue
            if (count := len(completion.token_ids)) != self.params.max_tokens:
                return "the end of the model's context or of the cache"
            if not self.names_its_limit:
                return f"the default limit of {count} tokens, which --max-tokens changes"
        return None


class RequestMaker:
    def __init__(self, arguments: argparse.Namespace, options: Mapping[str, Any]) -> None:
        self._params = SamplingParams(**options)
        self._template = arguments.chat_template
        self._variables = arguments.chat_template_kwargs or {}
        self._engine_options = engine_options(arguments)
        self._checkpoint = Checkpoint(arguments.model, arguments.revision)
        self._reader = PromptReader(
            spec_of(self._checkpoint),
            self._checkpoint,
            arguments.use_generation_config is not False,
        )

    def load(self) -> LLM:
        return LLM(self._checkpoint, **self._engine_options)

    def make(self, entry: Entry) -> Request:
        try:
            options, others = split_fields(entry.fields)
            params = dataclasses.replace(self._params, **options) if options else self._params
        except (TypeError, ValueError) as error:
            raise ValueError(f"{entry.name}: {error}") from None
        try:
            ids = self._encode(entry, params)
            filled = self._reader.complete(params, ids, len(ids), entry.name, _AFTER_RAW_TEXT)
        except TypeError as error:  # here the fault is in the data, not in a program
            raise ValueError(str(error)) from None
        # The engine fills in the other options again, to the same values.
        limited = dataclasses.replace(params, max_tokens=filled.max_tokens)
        return Request(entry, ids, limited, others, not is_unset(params.max_tokens))

    def _encode(self, entry: Entry, params: SamplingParams) -> list[int]:
        if not entry.is_chat:
            return self._reader.encode(entry.prompt, entry.name, only_scores=params.max_tokens == 0)
        own = entry.fields.get("chat_template_kwargs") or {}
        if not isinstance(own, dict):
            raise ValueError(
                f"{entry.name}: chat_template_kwargs must be an object, got {reprlib.repr(own)}"
            )
        aids = {
            key: entry.fields[key] for key in VARIABLES if entry.fields.get(key) not in (None, [])
        }
        variables = self._variables | aids | own
        return self._reader.encode_chat(entry.prompt, entry.name, self._template, variables)


def stream(
    llm: LLM, requests: Sequence[Request], **options: Any
) -> contextlib.closing[Generator[StreamOutput]]:
    """A request that fails gets a result that says so, and the others go on."""
    ids, params = [r.ids for r in requests], [r.params for r in requests]
    return contextlib.closing(llm.stream(ids, params, on_error="return", **options))  # type: ignore[arg-type]
