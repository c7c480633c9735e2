"""Between padded rows and packed tokens.

B is the batch, L the padded width, T the number of packed tokens. Lengths and offsets are int32,
[n] or [n, 1], and may have more than B rows.
"""

from __future__ import annotations

from ..._binding import Tensor, call
from . import _current
from ._drop_in import drop_in, or_current_form


@or_current_form(_current.rebuild_padding_2026)
def rebuild_padding(
    tmp_out: Tensor,
    cu_seqlens_q: Tensor,
    seq_len_this_time: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_encoder: Tensor,
    output_padding_offset: Tensor | None,
    first_token_out: Tensor | int | None = None,
    max_input_length: int | None = None,
    enable_logprob: bool | None = None,
    *,
    num_tokens: int | None = None,
) -> Tensor:
    """Picks from packed hidden states the rows that the head needs.

    An idle sequence (no tokens this time, or encoder and decoder lengths of 0) gives zeros.

    Args:
        tmp_out: [T, D] in float32, float16 or bfloat16.
        cu_seqlens_q: [B + 1], where each sequence starts in `tmp_out`.
        seq_len_this_time: Each sequence's tokens in this step.
        seq_lens_decoder: The tokens that it had before.
        seq_lens_encoder: Its prompt length during prefill, else 0.
        output_padding_offset: For a speculative step, from `speculate_get_output_padding_offset`.
        first_token_out: [B, D], written in place given offsets and `enable_logprob`: a prefill of
            two tokens or more gets the row before its last. In FastDeploy's 7-argument form this
            place holds `max_input_length`, and that works too.
        max_input_length: L.
        enable_logprob: Whether to write `first_token_out`.
        num_tokens: With offsets, the number of output rows. Giving it avoids a sync on a GPU.

    Returns:
        Without offsets [B, D]: each prefill's last row and each decode's first. With offsets, one
        row for each prefill and for each decode token.

    Example:
        >>> import numpy as np
        >>> this, decoder, encoder = np.int32([[3, 0, 2], [0, 0, 5], [3, 0, 0]])
        >>> packed, starts = np.float32([[1], [2], [3], [4], [5]]), np.int32([0, 3, 3, 5])
        >>> rebuild_padding(packed, starts, this, decoder, encoder, None, 4).tolist()
        [[3.0], [0.0], [4.0]]
    """
    if enable_logprob is None and max_input_length is None:
        first_token_out, max_input_length = None, first_token_out
    return call(
        "rebuild_padding",
        tmp_out,
        cu_seqlens_q,
        seq_len_this_time,
        seq_lens_decoder,
        seq_lens_encoder,
        output_padding_offset,
        first_token_out,
        max_input_length,
        enable_logprob or False,
        num_tokens,
    )[0]


@or_current_form(_current.get_padding_offset_2026, _current.get_padding_offset_with_past)
def get_padding_offset(
    input_ids: Tensor,
    cum_offsets: Tensor,
    token_num: Tensor,
    seq_lens_this_time: Tensor,
    *,
    num_tokens: int | None = None,
) -> list[Tensor]:
    """Packs the first `seq_lens_this_time[b]` ids of each row end to end.

    Args:
        input_ids: int64 [B, L].
        cum_offsets: The inclusive running sum of `L - seq_lens_this_time`. It sets the boundaries.
        token_num: One integer, T. It may be on the CPU.
        seq_lens_this_time: [B].
        num_tokens: T again, in place of reading `token_num`. Giving it avoids a sync on a GPU.

    Returns:
        The packed ids, int64 [T]; each one's row, int32 [T]; and the boundaries `cu_seqlens_q` and
        `cu_seqlens_k`, equal, int32 [B + 1]. Slots that no row fills hold 0.

    Example:
        >>> import numpy as np
        >>> ids, this = np.array([[11, 12, 0], [21, 0, 0]]), np.int32([2, 1])
        >>> [x.tolist() for x in get_padding_offset(ids, np.int32([1, 3]), np.array([3]), this)]
        [[11, 12, 21], [0, 0, 1], [0, 2, 3], [0, 2, 3]]
    """
    return call(
        "get_padding_offset", input_ids, cum_offsets, token_num, seq_lens_this_time, num_tokens
    )


@drop_in
def speculate_get_padding_offset(
    input_ids: Tensor,
    draft_tokens: Tensor,
    cum_offsets: Tensor,
    token_num: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    *,
    num_tokens: int | None = None,
) -> list[Tensor]:
    """`get_padding_offset`, with rows that are not in prefill read from `draft_tokens`.

    `draft_tokens` is int64 [B, K], and columns past K read as 0.

    Example:
        >>> import numpy as np
        >>> ids, drafts = np.array([[11, 12, 0], [21, 0, 0]]), np.array([[0, 0], [31, 32]])
        >>> padding, this, encoder = np.int32([[1, 2], [2, 2], [2, 0]])
        >>> speculate_get_padding_offset(ids, drafts, padding, np.array([4]), this, encoder)[0]
        array([11, 12, 31, 32])
    """
    return call(
        "speculate_get_padding_offset",
        input_ids,
        draft_tokens,
        cum_offsets,
        token_num,
        seq_lens_this_time,
        seq_lens_encoder,
        num_tokens,
    )
