"""The fused sampler and its relatives. docs/sampling.md has the exact rules."""

from __future__ import annotations

from typing import Any

from ..._binding import Tensor, call
from ..._checks import check_int
from ..._results import Sampled, Scored, Verified, named

_MOST_LOGPROBS = 1024  # kMostRanked in csrc/ops/sampling/row.h


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = 0,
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
        top_k: Keeps exactly the first k tokens. None, or 0 or less, keeps all.
        top_p: Keeps a token if the mass ranked before it is less than this part of what top-k left.
        min_p: Keeps a token whose probability is at least this part of the largest.
        seed: With a seed for each row, a row's token is the same in any batch. That a GPU gives
            the CPU's token is shown only in an emulator. One number gives each row its own stream.
            None draws from the framework's generator.
        position: Selects a fresh draw for the same seed; usually the token's index.
        repetition_penalty: Divides the positive logits of ids in `prompt_ids` or `output_ids`, and
            multiplies the negative ones.
        frequency_penalty: Subtracted for each time that an id occurs in `output_ids`.
        presence_penalty: Subtracted once from each id that occurs in `output_ids`.
        prompt_ids: The prompt so far.
        output_ids: The tokens generated so far.
        bias_ids: Where to add `bias_values`. Repeated ids add up. One list, [N] or [1, N], serves
            every row.
        bias_values: Likewise, or a tensor of no dimensions for every id. -inf bans a token.
        bitmask: int32 [B, ceil(V / 32)], or one row for all. Token v is allowed if bit v % 32 of
            word v // 32 is set. A shorter mask bans the tokens that it has no word for.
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
    return call(
        "sample", logits, temperature, top_k, top_p, min_p, seed, position,
        repetition_penalty, frequency_penalty, presence_penalty,
        prompt_ids, output_ids, bias_ids, bias_values, bitmask, vocab_size,
        token_ids, prompt_lens, output_lens,
    )[0]  # fmt: skip


_DEFAULTS = dict(sample.__kwdefaults__ or {})
_NUM_FIRST_OPTIONS = list(_DEFAULTS).index("token_ids")


def all_options(caller: str, given: dict[str, Any]) -> dict[str, Any]:
    """`sample`'s options in order, with its defaults for those not given."""
    for name in given:
        if name not in _DEFAULTS:
            raise TypeError(f"{caller}() got an unexpected keyword argument '{name}'")
    return {**_DEFAULTS, **given}  # PyTorch 2.7 cannot compile the operator |


def call_sampler(op: str, logits: Tensor, options: dict[str, Any], *more: Any) -> list[Tensor]:
    """Runs an op that has `more` between `sample`'s first options and those that it gained."""
    values = list(options.values())
    return call(op, logits, *values[:_NUM_FIRST_OPTIONS], *more, *values[_NUM_FIRST_OPTIONS:])


def sample_with_logprobs(
    logits: Tensor, num_logprobs: int, *, processed: bool = False, **options: Any
) -> Sampled:
    """`sample`, with the log-probabilities of its token and of the likeliest ones.

    Args:
        logits: As for `sample`.
        num_logprobs: How many of the likeliest tokens to report, 0 to 1,024.
        processed: Describe the distribution that was drawn from, after every option. Otherwise it
            is that of the raw logits, before any mask, bias or temperature.
        **options: Any of `sample`'s.

    Returns:
        A named tuple: `ids` int64 [B], `logprob` float32 [B], `rank` int64 [B] from 1, and
        `top_ids` and `top_logprobs` [B, num_logprobs] in rank order. Columns beyond the tokens that
        a row can give hold -1 and -inf. Where the id is -1, or a raw row is described and has a NaN
        or +inf, `logprob` is NaN and `rank` 0.

    Example:
        >>> import numpy as np
        >>> result = sample_with_logprobs(np.float32([[0, 5, 5]]), 2, temperature=0)
        >>> result.ids.tolist(), result.rank.tolist(), result.top_ids.tolist()
        ([1], [1], [[1, 2]])
    """
    # Before the draw, which would take a seed from the generator.
    if not isinstance(num_logprobs, bool):  # ops take a bool as 0 or 1
        check_int("sample_with_logprobs: num_logprobs", num_logprobs, 0, _MOST_LOGPROBS)
    options = all_options("sample_with_logprobs", options)
    ids = call_sampler("sample", logits, options)[0]
    if processed:
        # Any seed will do, but None would advance the generator.
        options["seed"] = 0
        scores = call_sampler("processed_logprobs", logits, options, ids, num_logprobs)
    else:
        scores = call("logprobs", logits, ids, num_logprobs, options["vocab_size"])
    return named(Sampled, [ids, *scores])


def token_logprobs(
    logits: Tensor, ids: Tensor, *, temperature: float | Tensor = 1.0, vocab_size: int | None = None
) -> Scored:
    """The log-probabilities and ranks of given tokens, with no softmax in memory.

    Args:
        logits: As for `sample`.
        ids: int32 or int64, [B] or [B, N].
        temperature: Divides the logits. At 0 the first token has all the probability.
        vocab_size: As for `sample`.

    Returns:
        A named tuple in the shape of `ids`: `logprob` float32, and `rank` int64 from 1. An id
        outside the vocabulary, such as a label of -100, gives 0 for both. The others give NaN and 0
        in a row that has a NaN, a +inf or no finite logit.

    Example:
        >>> import numpy as np
        >>> logits = np.log(np.float32([[1, 1, 2], [1, 1, 2]]))
        >>> logprob, rank = token_logprobs(logits, np.array([1, -100]))
        >>> np.exp(logprob).round(3).tolist(), rank.tolist()
        ([0.25, 1.0], [3, 0])
    """
    return named(Scored, call("token_logprobs", logits, ids, temperature, vocab_size))


def banned_next_ids(
    token_ids: Tensor,
    lens: int | Tensor,
    *,
    no_repeat_ngram_size: int | Tensor = 0,
    bad_sequences: Tensor | None = None,
) -> Tensor:
    """The ids that would complete a repeated n-gram or a banned sequence, for `sample`'s bias.

    Args:
        token_ids: int32 or int64 [B, N], each row's prompt and then its output.
        lens: How many of each row's ids are real.
        no_repeat_ngram_size: No run of this many tokens may occur twice. 0 allows any. A tensor has
            an entry for each row.
        bad_sequences: [S, M] for all rows, or [B, S, M]. A sequence ends at its first negative id.
            Its last token is banned where the row ends with its others.

    Returns:
        int64 [B, S + N], or [B, S] if `no_repeat_ngram_size` is the number 0. Each sequence and
        each n-gram has a column, which holds the id that it bans, or -1 as padding.

    Example:
        >>> import numpy as np
        >>> banned_next_ids(np.array([[7, 8, 9, 7]]), 4, no_repeat_ngram_size=2).tolist()
        [[8, -1, -1, -1]]
    """
    return call("banned_next_ids", token_ids, lens, no_repeat_ngram_size, bad_sequences)[0]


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
        **options: Any of `sample`'s, with an entry for each sequence. `bitmask` may also have a
            row for each position: as [B, K + 1, W], or as [R, W] where R is not B.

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
    options = all_options("verify_drafts", options)
    outputs = call_sampler("verify_drafts", logits, options, draft_ids, seq_lens_output)
    return named(Verified, outputs)
