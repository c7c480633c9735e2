"""The fields of a request and their types. `SamplingParams` checks the ranges of its own."""

from __future__ import annotations

import reprlib
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from .._request_fields import whole_number
from ._errors import ApiError, bad_field
from ._json import Json

T = TypeVar("T")
R = TypeVar("R", bound="Request")

MOST_CHOICES = 128  # in one answer
_MOST_IDS = 1024

# These change no answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# We lack these, and each does nothing at this value.
_NEUTRAL: Json = {"best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}
_NEUTRAL |= {"use_beam_search": False, "length_penalty": 1, "functions": []}


def _by_id(biases: Any) -> Any:
    if not isinstance(biases, dict):
        return biases
    if len(biases) > _MOST_IDS or not all(key.isascii() and key.isdecimal() for key in biases):
        raise ValueError(f"it must have token ids as its keys, and {_MOST_IDS} at most")
    return {int(key): bias for key, bias in biases.items()}


def _listed(value: Any) -> Any:
    return [value] * bool(value) if isinstance(value, str) else value


def _several(prompt: Any) -> Any:
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_several else [prompt]


Int: TypeAlias = Annotated[int, BeforeValidator(whole_number)]
# A long list of bad items would make as many errors.
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
NumTop: TypeAlias = Annotated[Int, Field(ge=0, le=20)]
# Every step searches for each of them.
Stops: TypeAlias = Annotated[
    Items[Annotated[str, Field(max_length=256)]], Field(max_length=32), BeforeValidator(_listed)
]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave out."""
        if not isinstance(given, dict):
            raise ValueError("it must be an object")
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(_Object):
    include_usage: bool = False


class Sampling(_Object):
    """Those that go to `SamplingParams` as they are."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: Int | None = None
    min_p: float | None = None
    seed: Int | None = None
    n: Annotated[Int, Field(ge=1, le=MOST_CHOICES)] = 1
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_by_id)] | None = None
    max_tokens: Int | None = None
    min_tokens: Int | None = None
    stop: Stops | None = None
    stop_token_ids: Annotated[Items[Int], Field(max_length=_MOST_IDS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None


class Request(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self) -> Json:
        return self.model_dump(include=set(Sampling.model_fields), exclude_none=True)


class CompletionRequest(Request):
    prompt: Annotated[Items[str | Items[int]], BeforeValidator(_several)]
    echo: bool = False
    logprobs: NumTop | None = None


class Function(_Object):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str = ""
    parameters: Json | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class CalledFunction(_Object):
    name: str
    arguments: str | Json


class ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    # Named so that they are refused, where other unknown fields of a message are passed over.
    audio: None = None
    function_call: None = None


class ChatRequest(Request):
    messages: Items[Message]
    max_tokens: Annotated[Int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0
    response_format: Json | None = None
    tools: Annotated[Items[Tool], Field(max_length=128)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)


def read_fields(kind: type[R], body: Json) -> R:
    known = kind.model_fields.keys() | _IGNORED
    for name, value in body.items():
        if name not in known and value not in (None, _NEUTRAL.get(name)):
            raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        # A union has a fault for each of its types. The deepest is of the type that was meant.
        fault = max(error.errors(), key=lambda each: len(each["loc"]))
    name = _path(body, fault["loc"])
    if fault["type"] == "missing":
        raise bad_field(f"{name}.{fault['loc'][-1]}".lstrip("."), "is required")
    rule = fault["msg"].removeprefix("Value error, ")
    raise bad_field(name, f"is not valid: {rule}, got {reprlib.repr(fault['input'])}")


def _path(value: Any, steps: tuple[int | str, ...]) -> str:
    """Such as messages[0].role. Pydantic's steps also name the types of a union."""
    path = ""
    for step in steps:
        if isinstance(value, dict) and step in value:
            path, value = f"{path}.{step}", value[step]
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            path, value = f"{path}[{step}]", value[step]
    return path.lstrip(".")
