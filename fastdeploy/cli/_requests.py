"""Checks prompts against a checkpoint before its weights are read, and runs them."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..checkpoints import Checkpoint, spec_of
from ..engine import LLM, RequestError, RequestOutput, SamplingParams
from ..engine.params import OPTIONS, is_unset
from ..engine.prompts import PromptReader
from ._options import engine_options, with_int_keys
from ._prompt_files import Entry

_AFTER_RAW_TEXT = 64  # tokens, by default


@dataclasses.dataclass(frozen=True)
class Request:
    entry: Entry
    ids: list[int]
    params: SamplingParams
    other_fields: dict[str, Any]  # of its line, to be given back
    names_its_limit: bool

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
        options = {name: value for name, value in entry.fields.items() if _is_option(name, value)}
        others = {name: value for name, value in entry.fields.items() if name not in options}
        params = self._params_with(options, entry.name)
        try:
            ids = self._encode(entry, params)
            filled = self._reader.complete(params, ids, len(ids), entry.name, _AFTER_RAW_TEXT)
        except TypeError as error:  # here the fault is in the data, not in a program
            raise ValueError(str(error)) from None
        # The engine fills in the other options again, to the same values.
        limited = dataclasses.replace(params, max_tokens=filled.max_tokens)
        return Request(entry, ids, limited, others, not is_unset(params.max_tokens))

    def _params_with(self, fields: Mapping[str, Any], name: str) -> SamplingParams:
        # A table that is saved as JSON has null in its empty cells.
        options = {option: value for option, value in fields.items() if value is not None}
        for option, value in options.items():
            # Python would take the text "false" for true.
            if isinstance(getattr(self._params, option), bool) and value not in (True, False):
                raise ValueError(
                    f"{name}: {option} must be true or false, got {reprlib.repr(value)}"
                )
        if isinstance(biases := options.get("logit_bias"), dict):
            options["logit_bias"] = with_int_keys(biases)
        elif biases is not None:
            raise ValueError(
                f"{name}: logit_bias must map ids to numbers, got {reprlib.repr(biases)}"
            )
        try:
            return dataclasses.replace(self._params, **options) if options else self._params
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None

    def _encode(self, entry: Entry, params: SamplingParams) -> list[int]:
        if not entry.is_chat:
            return self._reader.encode(entry.prompt, entry.name, only_scores=params.max_tokens == 0)
        own = entry.fields.get("chat_template_kwargs") or {}
        if not isinstance(own, dict):
            raise ValueError(
                f"{entry.name}: chat_template_kwargs must be an object, got {reprlib.repr(own)}"
            )
        aids = {key: entry.fields[key] for key in ("tools", "documents") if entry.fields.get(key)}
        variables = self._variables | aids | own
        return self._reader.encode_chat(entry.prompt, entry.name, self._template, variables)


def _is_option(name: str, value: object) -> bool:
    """A list of log-probabilities is the result of an earlier run."""
    return name in OPTIONS and not (name.endswith("logprobs") and isinstance(value, list))


@contextlib.contextmanager
def streaming(llm: LLM, requests: Sequence[Request], **options: Any) -> Iterator[Any]:
    """`llm.stream`, with errors that call a prompt by our name for it and not by its index."""
    try:
        news: Any = llm.stream([r.ids for r in requests], [r.params for r in requests], **options)
    except ValueError as error:
        message = re.sub(
            r"prompts\[(\d+)\]", lambda m: requests[int(m[1])].entry.name, str(error), count=1
        )
        raise ValueError(message) from None
    try:
        with contextlib.closing(news):
            yield news
    except RequestError as error:
        raise RuntimeError(f"{requests[error.index].entry.name}: {error.cause}") from None
