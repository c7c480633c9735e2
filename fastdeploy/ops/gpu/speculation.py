"""FastDeploy's ops for speculative decoding.

B is the batch and L the padded width. Per-row tensors are [n] or [n, 1], and may have more than B
rows. Sequence lengths and offsets are int32; ids, steps and length limits are int64.
"""

from __future__ import annotations

from ..._binding import Tensor, call
from . import _current
from ._drop_in import drop_in, or_current_form


@drop_in
def speculate_get_seq_lens_output(
    seq_lens_this_time: Tensor, seq_lens_encoder: Tensor, seq_lens_decoder: Tensor
) -> Tensor:
    """Counts each row's tokens that need logits: a prefill's last one, and all of a decode's.

    Args:
        seq_lens_this_time: [B], each row's tokens in this step.
        seq_lens_encoder: Its prompt length during prefill, else 0.
        seq_lens_decoder: Not used.

    Returns:
        int32 [B]. A row with no tokens this time gives 0.

    Example:
        >>> import numpy as np
        >>> speculate_get_seq_lens_output(*np.int32([[3, 0, 2], [3, 0, 0], [0, 0, 5]])).tolist()
        [1, 0, 2]
    """
    return call(
        "speculate_get_seq_lens_output", seq_lens_this_time, seq_lens_encoder, seq_lens_decoder
    )[0]


@drop_in
def speculate_get_output_padding_offset(
    output_cum_offsets_tmp: Tensor,
    out_token_num: Tensor,
    seq_lens_output: Tensor,
    max_seq_len: int,
    *,
    num_tokens: int | None = None,
) -> list[Tensor]:
    """Gives the padding that precedes each output token, as `rebuild_padding` takes it.

    Args:
        output_cum_offsets_tmp: The inclusive running sum of `L - seq_lens_output`. It sets where
            each row starts.
        out_token_num: One int32 or int64, the number of output tokens. It may be on the CPU.
        seq_lens_output: [B], from `speculate_get_seq_lens_output`.
        max_seq_len: L.
        num_tokens: The number again, in place of reading `out_token_num`. Giving it avoids a sync
            on a GPU.

    Returns:
        The padding before each output token, int32 [out_token_num], with 0 in slots that no row
        fills; and the padding before each row, int32 [B].

    Example:
        >>> import numpy as np
        >>> sums, lengths = np.int32([3, 7, 9]), np.int32([1, 0, 2])
        >>> offsets = speculate_get_output_padding_offset(sums, np.int32([3]), lengths, 4)
        >>> [array.tolist() for array in offsets]
        [[0, 7, 7], [0, 3, 7]]
    """
    return call(
        "speculate_get_output_padding_offset",
        output_cum_offsets_tmp,
        out_token_num,
        seq_lens_output,
        max_seq_len,
        num_tokens,
    )


@or_current_form(_current.ngram_match_2026, _current.ngram_match_with_padding)
def ngram_match(
    input_ids: Tensor,
    input_ids_len: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    draft_token_num: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    max_dec_len: Tensor,
    max_ngram_size: int,
    max_draft_tokens: int,
    *,
    token_budget: int = 128,
) -> None:
    """Drafts, for each decoding row, what followed an earlier occurrence of its latest tokens.

    It prefers a longer match, then the prompt over the history, then the earliest occurrence that
    has a successor. The tensors may all be on the CPU or all on a GPU, where it needs no sync.

    Args:
        input_ids: [B, L], the prompts.
        input_ids_len: int64, their lengths; L at most.
        pre_ids: [B, N], the history, with generated token k in column k, counted from 1.
        step_idx: The column of the latest token; less than N.
        draft_token_num: int32, the most drafts for each row; less than K.
        draft_tokens: [B, K]. The drafts are written from column 1.
        seq_lens_this_time: [B]. Becomes 1 plus the number of drafts, or 0 where
            `seq_lens_decoder` is 0. A row in prefill keeps its value.
        seq_lens_encoder: Each row's prompt length during prefill, else 0.
        seq_lens_decoder: The tokens that it has already fed to the model.
        max_dec_len: A row drafts `max_dec_len - step_idx - 1` tokens at most.
        max_ngram_size: The longest match to look for, 0 to 1024.
        max_draft_tokens: Not used, as in FastDeploy.
        token_budget: FastDeploy's `INFER_WITH_REFERENCE_TOKENUM_THRESHOLD`. Rows draw on it in
            order. A row's room is the budget, less the earlier rows' `seq_lens_this_time`, and
            less 1 for itself, each later decode and each prefill. It drafts no more than its room,
            and nothing in a room of 1.

    Example:
        >>> import numpy as np
        >>> prompt, history = np.int64([[1, 2, 3, 4, 5]]), np.int64([[-1, 2, 3]])
        >>> drafts, lengths = np.int64([[3, 0, 0, 0]]), np.int32([[1], [0], [6]])
        >>> ngram_match(
        ...     prompt, np.int64([5]), history, np.int64([2]), np.int32([3]), drafts, *lengths,
        ...     np.int64([99]), 2, 3,
        ... )
        >>> drafts.tolist(), lengths[0].item()
        ([[3, 4, 5, 0]], 3)
    """
    call(
        "ngram_match",
        input_ids,
        input_ids_len,
        pre_ids,
        step_idx,
        draft_token_num,
        draft_tokens,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        max_dec_len,
        max_ngram_size,
        token_budget,
    )
