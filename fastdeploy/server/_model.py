"""The model as requests see it: its name, its tokenizer and its chat template."""

from __future__ import annotations

import contextlib
import re
import reprlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..engine import LLM, SamplingParams
from ._errors import ApiError
from ._fields import Sampling
from ._json import Json
from ._logprobs import Speller

_A_FIELD = re.compile(rf"\b({'|'.join(Sampling.model_fields)})\b")
_TOO_LONG = re.compile(r"the model's context|the most for a context")


class ServedModel:
    """All that is slow in taking a request happens here, and not in the thread that runs steps."""

    def __init__(
        self,
        llm: LLM,
        name: str,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if llm.tokenizer is None:
            raise ValueError("serving needs a tokenizer, but the checkpoint has no tokenizer.json")
        self.name, self.tokenizer = name, llm.tokenizer
        self.speller = Speller(llm.reader.vocabulary)
        self._reader = llm.reader
        self._template, self._variables = chat_template, dict(chat_template_kwargs or {})
        self.card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "fastdeploy",
            "max_model_len": self._reader.max_model_len,
        }
        greeting = [{"role": "user", "content": "Hello"}]
        if chat_template or chat_template_kwargs:  # a bad flag should not wait for a request
            self._reader.encode_chat(greeting, "a first chat", chat_template, self._variables)
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": "f", "description": "", "parameters": parameters}
        try:
            self.encode_chat(greeting, {"tools": [{"type": "function", "function": function}]})
            self.knows_tools = True
        except ApiError:
            self.knows_tools = False

    def warm_up(self) -> None:
        """The first schema, and the first message with a special token, each have the library copy
        its tokenizer. That holds the interpreter, and would stall every stream."""
        with contextlib.suppress(ApiError):
            self.params({"json_schema": "{}"}, [[0]])
        with contextlib.suppress(ApiError):
            special = "".join(self.speller.special.values())
            self.encode_chat([{"role": "user", "content": special}], {})

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"the model {reprlib.repr(name)} is not served here: see /v1/models"
            raise ApiError(404, message, "model", "model_not_found")

    def encode(self, prompt: str | list[int], name: str, only_scores: bool) -> list[int]:
        with self._blaming(name):
            return self._reader.encode(prompt, name, only_scores)

    def encode_chat(self, messages: Sequence[Json], variables: Json) -> list[int]:
        with self._blaming("messages"):
            variables = self._variables | variables
            return self._reader.encode_chat(messages, "messages", self._template, variables)

    def params(
        self, options: Json, prompts: Sequence[list[int]], schema_field: str | None = None
    ) -> SamplingParams:
        """Checks the options, and leaves their schema compiled for the engine to find."""
        with self._blaming(schema_field, or_any_named=True):
            params = SamplingParams(**options)
            for ids in prompts:
                self._reader.complete(params, ids, len(ids), "the request")
        return params

    @contextlib.contextmanager
    def _blaming(self, field: str | None, or_any_named: bool = False) -> Iterator[None]:
        """Makes a 400 of the library's refusal."""
        try:
            yield
        except (TypeError, ValueError) as error:
            source = self._reader.checkpoint.name  # type: ignore[union-attr]
            message = str(error).replace(f" of {source} ", " of the model ")  # it may be a path
            # What follows "has a constraint" quotes the client's schema.
            if or_any_named and (named := _A_FIELD.search(message.split("a constraint")[0])):
                field = named[0]
            if field and field not in message:
                message = f"{field}: {message}"
            code = "context_length_exceeded" if _TOO_LONG.search(message) else None
            raise ApiError(400, message, field, code) from None
