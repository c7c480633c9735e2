"""Makes a request of a prompt, or refuses it before it can affect any other."""

from __future__ import annotations

import reprlib
import zlib
from array import array
from collections import deque
from collections.abc import Hashable

from ._blocks import BLOCK_SIZE
from ._forks import fresh_seed
from ._loop import Loop
from ._outputs import StreamOutput
from ._request import Request
from .params import SamplingParams, is_unset
from .prompts import Prompt


def make_request(
    loop: Loop,
    prompt: Prompt,
    params: SamplingParams | None,
    news: deque[StreamOutput],
    index: int | None = None,
    owner: Hashable = None,
) -> Request:
    """`index` is the prompt's place among those of one call, and `owner` stands for that call."""
    reader, name = loop.reader, "the prompt" if index is None else f"prompts[{index}]"
    params = SamplingParams() if params is None else params
    with loop.model.ranks.agreement("LLM") as agreement:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"expected SamplingParams, got {reprlib.repr(params)}")
        ids = reader.encode(prompt, name, only_scores=params.max_tokens == 0)
        banned_first = reader.defaults.banned_first if is_unset(params.suppress_tokens) else []
        params = reader.complete(params, prompt, len(ids), name)
        max_tokens = _max_tokens(loop, len(ids), params, name)
        agreement.require_same(
            **{f"the checksum of {name}": zlib.crc32(array("q", ids))}, sampling_params=params
        )
        agreement.share(fresh_seed(loop.model.device) if params.seed is None else int(params.seed))
    request_id = next(loop.request_ids)
    return Request(
        id=request_id,
        index=request_id if index is None else index,
        prompt=prompt if isinstance(prompt, str) else list(ids),
        prompt_ids=ids,
        params=params,
        seed=agreement.shared[0][0],  # the first rank's
        max_tokens=max_tokens,
        reader=reader,
        grammar=reader.grammars.of(params, name),
        stop_ids=reader.stop_ids(params, prompt),
        bad_words=reader.bad_words(params, name),
        bad_sequences=reader.bad_sequences(params, name),
        banned_first=banned_first,
        news=news,
        owner=owner or request_id,
    )


def _max_tokens(loop: Loop, prompt_len: int, params: SamplingParams, name: str) -> int:
    most = loop.reader.max_model_len - prompt_len
    cache = None if loop.cache.can_grow else loop.cache.num_blocks * BLOCK_SIZE
    if params.max_tokens is not None:
        most = min(most, int(params.max_tokens))
    elif cache is not None:
        most = min(most, max(cache - prompt_len + 1, 1))
    # The last token is drawn but never read.
    if cache is not None and prompt_len + max(most - 1, 0) > cache:
        raise ValueError(
            f"{name} has {prompt_len} tokens and may add {most}, but the cache holds {cache}: "
            "raise num_cache_tokens or lower max_tokens"
        )
    return most
