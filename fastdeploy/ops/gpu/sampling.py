"""The fused sampler and its relatives. docs/sampling.md has the exact rules."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._dispatch import Tensor, call


# Both are built with `tuple.__new__`. Paddle 3's bytecode tracer turns a call of the class into a
# plain tuple, and Paddle 2's source tracer breaks `_make`.
class Sampled(NamedTuple):
    ids: Tensor
    logprob: Tensor
    rank: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class Verified(NamedTuple):
    ids: Tensor
    counts: Tensor


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    position: int | Tensor = 0,
    repetition_penalty: float | Tensor = 1.0,
    frequency_penalty: float | Tensor = 0.0,
    presence_penalty: float | Tensor = 0.0,
    prompt_ids: Tensor | None = None,
    output_ids: Tensor | None = None,
    bias_ids: Tensor | None = None,
    bias_values: Tensor | None = None,
    bitmask: Tensor | None = None,
    vocab_size: int | None = None,
    token_ids: Tensor | None = None,
    prompt_lens: int | Tensor | None = None,
    output_lens: int | Tensor | None = None,
) -> Tensor:
    """Draws a token from each row of logits, exactly, in one launch.

    The steps are mask, bias, penalties, temperature, top-k, top-p, min-p and the draw. Each number
    may instead be a tensor with an entry for each row, [B] or [B, 1]. In the lists of ids, which
    are int32 or int64 [B, N], an id outside the vocabulary is padding.

    Args:
        logits: [B, V] in float32, float16 or bfloat16, with V up to 2^22. It is never written.
        temperature: 0 is greedy. Tokens rank by value, and equal values by lower id.
        top_k: Keeps exactly the first k tokens. 0 or less keeps all.
        top_p: Keeps a token if the mass ranked before it is less than this part of what top-k left.
        min_p: Keeps a token whose probability is at least this part of the largest.
        seed: With a seed for each row, a row's token is the same in any batch and on any device.
            One number gives each row its own stream. None draws from the framework's generator.
        position: Selects a fresh draw for the same seed; usually the token's index.
        repetition_penalty: Divides the positive logits of ids in `prompt_ids` or `output_ids`, and
            multiplies the negative ones.
        frequency_penalty: Subtracted for each time that an id occurs in `output_ids`.
        presence_penalty: Subtracted once from each id that occurs in `output_ids`.
        prompt_ids: The prompt so far.
        output_ids: The tokens generated so far.
        bias_ids: Where to add `bias_values`. Repeated ids add up.
        bias_values: Of the same shape. -inf bans a token.
        bitmask: int32 [B, ceil(V / 32)]. Token v is allowed if bit v % 32 of word v // 32 is set.
        vocab_size: Only this many columns of a padded head are tokens.
        token_ids: In place of `prompt_ids` and `output_ids`, one buffer in which a row has its
            prompt and then its output. What follows them is not read.
        prompt_lens: With `token_ids`, the length of each row's prompt.
        output_lens: With `token_ids`, the length of its output.

    Returns:
        int64 [B]. A row gets -1 if nothing is allowed, an allowed logit is NaN, or an entry of a
        per-row tensor is out of range. A number that is out of range raises ValueError.

    Example:
        >>> import numpy as np
        >>> sample(np.array([[1, 4, 2], [3, 0, 3]], np.float32), temperature=0).tolist()
        [1, 0]
    """
    values = (
        logits, temperature, top_k, top_p, min_p, seed, position,
        repetition_penalty, frequency_penalty, presence_penalty,
        prompt_ids, output_ids, bias_ids, bias_values, bitmask, vocab_size,
    )  # fmt: skip
    if token_ids is None and prompt_lens is None and output_lens is None:
        return call("sample", *values)[0]
    return call("sample_from_buffer", *values, token_ids, prompt_lens, output_lens)[0]


_BUFFER = ("token_ids", "prompt_lens", "output_lens")
_DEFAULTS = {k: v for k, v in (sample.__kwdefaults__ or {}).items() if k not in _BUFFER}


def _call_sampler(op: str, caller: str, logits: Tensor, given: dict[str, Any], *more: Any) -> Any:
    buffer = [given.pop(name, None) for name in _BUFFER]
    values = logits, *all_options(caller, given).values(), *more
    if buffer[0] is None and buffer[1] is None and buffer[2] is None:
        return call(op, *values)
    return call(f"{op}_from_buffer", *values, *buffer)


def all_options(op: str, given: dict[str, Any]) -> dict[str, Any]:
    """`sample`'s options up to `vocab_size` in order, with its defaults for those not given."""
    for name in given:
        if name not in _DEFAULTS:
            raise TypeError(f"{op}() got an unexpected keyword argument '{name}'")
    return _DEFAULTS | given


def sample_with_logprobs(logits: Tensor, num_logprobs: int, **options: Any) -> Sampled:
    """`sample`, and what the raw logits say of its token, before any mask, bias or temperature.

    Args:
        logits: As for `sample`.
        num_logprobs: How many of the likeliest tokens to report, 0 to 1,024.
        **options: Any of `sample`'s.

    Returns:
        A named tuple: `ids` int64 [B], `logprob` float32 [B], `rank` int64 [B] from 1, and
        `top_ids` and `top_logprobs` [B, num_logprobs] in rank order. Columns beyond a row's finite
        logits hold -1 and -inf. Where the id is -1, or the raw row has a NaN or +inf, `logprob` is
        NaN and `rank` 0.

    Example:
        >>> import numpy as np
        >>> result = sample_with_logprobs(np.float32([[0, 5, 5]]), 2, temperature=0)
        >>> result.ids.tolist(), result.rank.tolist(), result.top_ids.tolist()
        ([1], [1], [[1, 2]])
    """
    ids = _call_sampler("sample", "sample_with_logprobs", logits, options)[0]
    scores = call("logprobs", logits, ids, num_logprobs, options.get("vocab_size"))
    return tuple.__new__(Sampled, [ids, *scores])


def verify_drafts(
    logits: Tensor, draft_ids: Tensor, seq_lens_output: Tensor, **options: Any
) -> Verified:
    """Accepts each sequence's drafts for as long as `sample` would have drawn them.

    A sequence's j-th row of logits is sampled at `position + j`, with its first j drafts counted as
    output. So speculation never changes the text.

    Args:
        logits: [R, V], as `rebuild_padding` returns the rows of a speculative step.
        draft_ids: int32 or int64 [B, K].
        seq_lens_output: [B]. Each sequence's number of rows: its drafts plus one, or 0 if idle.
        **options: Any of `sample`'s, with an entry for each sequence.

    Returns:
        A named tuple: `ids` int64 [B, K + 1], the accepted drafts and one more token, padded with
        -1; and `counts` int32 [B], the number of tokens in each row of `ids`.

    Example:
        >>> import numpy as np
        >>> logits = np.eye(4, dtype=np.float32)[[2, 3, 0]]
        >>> ids, counts = verify_drafts(logits, np.array([[2, 1]]), np.array([3]), temperature=0)
        >>> ids.tolist(), counts.tolist()
        ([[2, 3, -1]], [2])
    """
    drafts = draft_ids, seq_lens_output
    outputs = _call_sampler("verify_drafts", "verify_drafts", logits, options, *drafts)
    return tuple.__new__(Verified, outputs)
