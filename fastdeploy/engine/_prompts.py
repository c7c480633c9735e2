"""Checks prompts against a model, and makes requests of them."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import paddle

from .._checks import check_int
from ._params import SamplingParams
from ._request import Request
from ._text import Detokenizer

Prompt: TypeAlias = str | Sequence[int]
Prompts: TypeAlias = Prompt | Iterable[Prompt]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class PromptReader:
    """It needs no weights, so bad prompts can be refused before any are loaded."""

    tokenizer: Any
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]

    def requests(self, prompts: Prompts, params: Params) -> list[Request]:
        listed = _as_list(prompts)
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(listed)
        if not isinstance(params, Sequence) or not all(
            isinstance(p, SamplingParams) for p in params
        ):
            raise TypeError(
                f"expected SamplingParams or a list of them, got {reprlib.repr(params)}"
            )
        if len(params) != len(listed):
            raise ValueError(f"there are {len(listed)} prompts but {len(params)} SamplingParams")

        requests = []
        for index, (prompt, options) in enumerate(zip(listed, params, strict=True)):
            ids = self.encode(prompt, f"prompt {index}")
            self._check_params(options, f"prompt {index}")
            end_ids = () if options.ignore_eos else self.eos_token_ids
            requests.append(
                Request(
                    index=index,
                    prompt=prompt if isinstance(prompt, str) else list(ids),
                    prompt_ids=ids,
                    params=options,
                    seed=_random_seed() if options.seed is None else options.seed,
                    max_tokens=min(options.max_tokens, self.max_model_len - len(ids)),
                    stop_ids=frozenset((*options.stop_token_ids, *end_ids)),
                    detokenizer=Detokenizer(self.tokenizer, ids),
                )
            )
        return requests

    def encode(self, prompt: Prompt, name: str) -> list[int]:
        """The prompt's ids. An error calls it by `name`."""
        if isinstance(prompt, np.ndarray | paddle.Tensor):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple | range):
            raise TypeError(f"{name} must be text or a list of ids, got {reprlib.repr(prompt)}")
        ids = self._tokenize(prompt, name) if prompt and isinstance(prompt, str) else prompt
        if not ids:
            raise ValueError(f"{name} is empty")
        if len(ids) >= self.max_model_len:
            raise ValueError(
                f"{name} ({reprlib.repr(prompt)}) has {len(ids)} tokens, but the model's context "
                f"of {self.max_model_len} must also hold a new one"
            )
        if not all(type(token) is int and 0 <= token < self.vocab_size for token in ids):
            for token in ids:
                check_int(f"an id in {name}", token, 0, self.vocab_size - 1)
        return list(map(int, ids))

    def _tokenize(self, text: str, name: str) -> list[int]:
        self._need_tokenizer(f"{name} is text")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode at character {error.start}") from None
        return self.tokenizer.encode(text).ids

    def _check_params(self, params: SamplingParams, name: str) -> None:
        for option in "logit_bias", "allowed_token_ids", "stop_token_ids":
            highest = max(getattr(params, option) or [0])
            check_int(f"{name}: an id in {option}", highest, 0, self.vocab_size - 1)
        if params.stop:
            self._need_tokenizer(f"{name} has stop strings")

    def _need_tokenizer(self, why: str) -> None:
        if self.tokenizer is None:
            raise ValueError(f"{why}, but the checkpoint has no tokenizer.json")


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, np.ndarray | paddle.Tensor):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | dict) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _random_seed() -> int:
    high, low = paddle.randint(0, 2**31 - 1, [2]).tolist()
    return high << 31 | low
