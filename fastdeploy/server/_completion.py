"""POST /v1/completions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..engine import TokenLogprobs
from ._errors import bad_field
from ._exchange import Exchange, Piece
from ._fields import MOST_CHOICES, CompletionRequest, read_fields
from ._json import Json
from ._model import ServedModel

_MOST_ECHOED = 2**20  # tokens, each counted with its likeliest alternatives


class Completion(Exchange):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Json, model: ServedModel) -> None:
        request = read_fields(CompletionRequest, body)
        super().__init__(request, model)
        given, self._speller = request.prompt, model.speller
        if len(given) * request.n > MOST_CHOICES:
            raise bad_field("prompt", f"and n together may ask for {MOST_CHOICES} choices at most")
        names = [f"prompt[{i}]" for i in range(len(given))] if len(given) > 1 else ["prompt"]
        self.prompts = [
            model.encode(prompt, name, only_scores=request.max_tokens == 0)
            for prompt, name in zip(given, names, strict=True)
        ]
        num_echoed = sum(map(len, self.prompts)) * request.n * (1 + (request.logprobs or 0))
        if request.echo and num_echoed > _MOST_ECHOED:
            raise bad_field("echo", f"may return {_MOST_ECHOED:,} tokens and logprobs at most")

        options = request.sampling() | {"logprobs": request.logprobs}
        if request.echo and request.logprobs is not None:
            options["prompt_logprobs"] = request.logprobs
            self.goes_by_steps = False  # the prompt's scores come with the result
        elif request.max_tokens == 0:  # the library allows that only to score, so we score nothing
            options["prompt_logprobs_from"] = max(map(len, self.prompts))
        self.params = model.params(options, self.prompts)
        self._echoes = request.echo
        self._texts = [p if isinstance(p, str) else model.tokenizer.decode(p, False) for p in given]
        self._offsets: dict[int, int] = {}  # of each choice's next token, once it has begun

    def _choice(self, piece: Piece) -> Json:
        place = piece.number // self.params.n
        echoes = self._echoes and piece.number not in self._offsets
        self._offsets.setdefault(piece.number, len(self._texts[place]))
        return {
            "index": piece.number,
            "text": self._texts[place] * echoes + piece.text,
            "logprobs": None if self.params.logprobs is None else self._logprobs(piece, place),
            "finish_reason": piece.finish_reason,
        }

    def _deltas(self, piece: Piece) -> Iterator[Json]:
        choice = self._choice(piece)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield choice

    def _logprobs(self, piece: Piece, place: int) -> Json:
        speller, tokens = self._speller, piece.token_ids
        scores: list[TokenLogprobs | None] = [*(piece.logprobs or ())]
        hidden = speller.special if self.params.skip_special_tokens else {}
        widths = (0 if token in hidden else speller.width(token) for token in tokens)
        offsets = list(itertools.accumulate(widths, initial=self._offsets[piece.number]))
        self._offsets[piece.number] = offsets.pop()
        if self._echoes:
            ids = self.prompts[place]
            # From the end, since a tokenizer may put a start token or a space before the text.
            behind = itertools.accumulate(map(speller.width, reversed(ids)))
            offsets[:0] = [max(len(self._texts[place]) - each, 0) for each in behind][::-1]
            tokens, scores[:0] = ids + tokens, self._results[place].prompt_logprobs or ()
        return speller.for_completion(tokens, scores, offsets)
