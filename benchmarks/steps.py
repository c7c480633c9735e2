"""Our generation and transformers', a step at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from fastdeploy import LLM, SamplingParams

# Gives nothing once it is set up, then the first token after each prompt, and so on.
Steps: TypeAlias = Callable[[list[list[int]]], Iterator[list[int]]]


def our_steps(llm: LLM, prompts: list[list[int]], temperature: float = 0.8) -> Iterator[list[int]]:
    """Unlike the peers', these include a real draw and the text."""
    options = dict(top_k=50, top_p=0.9, seed=0, max_tokens=256, ignore_eos=True)
    news = llm.stream(prompts, SamplingParams(temperature=temperature, **options))  # type: ignore[arg-type]
    yield []
    while True:
        yield [next(news).token_ids[0] for _ in prompts]


def transformers_steps(model: Any, prompts: list[list[int]]) -> Iterator[list[int]]:
    """Its cheapest loop: a cached forward pass and an argmax, with none of generate's extras."""
    ids, cache = torch.tensor(prompts, device=model.device), None
    yield []
    while True:
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.cache
        yield ids.ravel().tolist()
