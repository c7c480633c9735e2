"""POST /v1/chat/completions."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from .._request_fields import schema_of_format
from ._errors import ApiError, bad_field
from ._exchange import Exchange, Piece
from ._fields import ChatRequest, Message, read_fields
from ._json import Json
from ._model import ServedModel
from ._reply import END_THINK, TAGS, THINK, Parts, Reply
from ._tools import Tools, without_calls

_TAIL = 16  # tokens, which hold a tag that ends a prompt even where each is one byte


class Chat(Exchange):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Json, model: ServedModel) -> None:
        request = read_fields(ChatRequest, body)
        super().__init__(request, model)
        self._speller, tools = model.speller, Tools(request)
        schema = _schema_of(request.response_format)
        if tools.are_forced:
            schema = tools.schema()
        elif tools.offered and schema is not None:
            raise bad_field("response_format", 'leaves no room for a call under tool_choice "auto"')

        ids = _prompt(request, body.get("tools"), tools, model)
        is_thinking = model.tokenizer.decode(ids[-_TAIL:], False).rstrip().endswith(THINK)
        if is_thinking and schema is not None:  # it holds from the first token on
            ids += model.tokenizer.encode(f"\n{END_THINK}\n\n", add_special_tokens=False).ids
            is_thinking = False

        options = request.sampling() | _options(request, schema)
        # The engine would leave out a tag that is a special token. Then we leave out the others.
        special, self._hidden = set(self._speller.special.values()), None
        if request.skip_special_tokens and special & TAGS:
            options["skip_special_tokens"] = False
            self._hidden = re.compile("|".join(map(re.escape, special - TAGS)))
        source = None if schema is None else "tools" if tools.are_forced else "response_format"
        self.prompts, self.params = [ids], model.params(options, [ids], source)
        self._replies = [Reply(tools, is_thinking) for _ in range(request.n)]
        self._opening = {"role": "assistant", "content": None if tools.offered else ""}

    def _choice(self, piece: Piece) -> Json:
        parts = self._parts(piece)
        content = parts.content or (None if parts.calls else "")
        message = {"role": "assistant", "content": content, "refusal": None} | _thoughts(parts)
        if parts.calls:
            message["tool_calls"] = parts.calls
        return {
            "index": piece.number,
            "message": message,
            "logprobs": self._logprobs(piece),
            "finish_reason": self._finish_reason(piece),
        }

    def _deltas(self, piece: Piece) -> Iterator[Json]:
        blank = {"index": piece.number, "delta": {}, "logprobs": None, "finish_reason": None}
        # OpenAI's client needs the choices to open in order.
        if opening := self._opening:
            self._opening = {}
            yield from (blank | {"index": i, "delta": opening} for i in range(self.params.n))
        num_calls = self._replies[piece.number].num_calls
        parts, logprobs = self._parts(piece), self._logprobs(piece)
        delta = _thoughts(parts) | ({"content": parts.content} if parts.content else {})
        if delta or logprobs:
            yield blank | {"delta": delta, "logprobs": logprobs}
        for index, call in enumerate(parts.calls, num_calls):
            yield blank | {"delta": {"tool_calls": [{"index": index} | call]}}
        if piece.finish_reason:
            yield blank | {"finish_reason": self._finish_reason(piece)}

    def _parts(self, piece: Piece) -> Parts:
        text = self._hidden.sub("", piece.text) if self._hidden else piece.text
        return self._replies[piece.number].add(text, is_last=piece.finish_reason is not None)

    def _logprobs(self, piece: Piece) -> Json | None:
        if not piece.logprobs:
            return None
        return self._speller.for_chat(piece.token_ids, piece.logprobs)

    def _finish_reason(self, piece: Piece) -> str | None:
        has_calls = piece.finish_reason == "stop" and self._replies[piece.number].num_calls
        return "tool_calls" if has_calls else piece.finish_reason


def _prompt(request: ChatRequest, listed: object, tools: Tools, model: ServedModel) -> list[int]:
    """`listed` is the tools as the client wrote them, which is how a template should show them."""
    variables = request.chat_template_kwargs
    for name in variables:
        # A variable such as eos_token reaches the prompt as control tokens.
        if name in ("chat_template", "tools") or name.endswith("_token"):
            raise bad_field("chat_template_kwargs", f"may not set {name}")
    messages = list(map(_for_template, request.messages))
    if model.knows_tools or (tools.offered and not tools.are_forced):
        # The library refuses tools that the template would drop.
        shown = {"tools": listed} if tools.offered else {}
        return model.encode_chat(messages, variables | shown)
    return model.encode_chat(tools.described_in(without_calls(messages)), variables)


def _for_template(message: Message) -> Json:
    fields = message.model_dump(exclude_none=True)
    if message.role == "developer":
        fields["role"] = "system"
    if message.role == "assistant":  # many templates cannot do without a content
        fields.setdefault("content", "")
    if not message.tool_calls:
        fields.pop("tool_calls", None)
    return fields


def _schema_of(wanted: Json | None) -> Json | None:
    try:
        return None if wanted is None else schema_of_format(wanted)
    except ValueError as error:
        raise ApiError(400, str(error), "response_format") from None


def _options(request: ChatRequest, schema: Json | None) -> Json:
    if request.top_logprobs and not request.logprobs:
        raise bad_field("top_logprobs", "needs logprobs to be true")
    options = {
        "max_tokens": request.max_completion_tokens,
        "logprobs": request.top_logprobs if request.logprobs else None,
        "json_schema": None if schema is None else json.dumps(schema),
    }
    return {name: value for name, value in options.items() if value is not None}


def _thoughts(parts: Parts) -> Json:
    """Clients read one name or the other."""
    names = ("reasoning", "reasoning_content") if parts.reasoning else ()
    return dict.fromkeys(names, parts.reasoning)
