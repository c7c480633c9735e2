# mypy: disable-error-code="empty-body"
"""FastDeploy's speculative step, in its order of calls.

B is the batch, K the width of `draft_tokens`, and O the number of rows of logits. `token_ids_all`
has each row's prompt, and then its `step_idx` generated ids. Per-row tensors are [n] or [n, 1], and
may have more than B rows. Lengths, offsets and sequence numbers are int32, and the other integers
int64.
"""

from __future__ import annotations

from ..._binding import Tensor
from ._compiled import compiled
from ._drop_in import drop_in


@drop_in
@compiled(unused="seq_lens_decoder")
def speculate_pre_process(
    token_num: int,
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    draft_tokens: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
) -> list[Tensor]:
    """Packs prompts and drafts, and says which tokens need logits. `seq_lens_decoder` is not used.

    Returns:
        The four results of `get_padding_offset`. Then `cu_seqlens_q_output` [B + 1], where each
        sequence's logits start; `batch_id_per_token_output` [B * K], the sequence of each row of
        logits, and -1 past the last; and O, as int32 [1].

    Example:
        >>> import numpy as np
        >>> ids, drafts = np.int64([[11, 12], [0, 0]]), np.int64([[0, 0], [31, 32]])
        >>> this, encoder = np.int32([[2, 2], [2, 0]])
        >>> results = speculate_pre_process(4, ids, this, drafts, encoder, 0 * this)
        >>> results[0].tolist(), results[5].tolist()
        ([11, 12, 31, 32], [0, 1, 1, -1])
    """


@drop_in
@compiled(unused="max_seq_len", returns="logits")
def speculate_get_token_penalty_multi_scores(
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    bad_tokens_lens: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
    seq_lens_this_time: Tensor,
    batch_id_per_token_output: Tensor,
    cu_seqlens_q_output: Tensor,
    max_seq_len: int,
) -> Tensor:
    """`get_token_penalty_multi_scores` on logits [O, V], with options for each sequence.

    End tokens are masked in a sequence's j-th row while `cur_len + j < min_len`. As in FastDeploy,
    only the first `cur_len` generated ids count: not the prompt, and not the drafts. A row of no
    sequence is left alone, and `max_seq_len` is not used.

    Example:
        >>> import numpy as np
        >>> logits, one = np.float32([[4, 4], [4, 4]]), np.int64([1])
        >>> scores, layout = np.float32([[2], [0], [0], [1]]), np.int32([[0, 0], [0, 2]])
        >>> speculate_get_token_penalty_multi_scores(
        ...     np.int64([[1, 0]]), one, logits, *scores, np.int64([[0]]), 0 * one, one, one, one,
        ...     np.int32([2]), *layout, 0,
        ... ).tolist()
        [[2.0, 4.0], [2.0, 4.0]]
    """


@drop_in
@compiled()
def build_sampling_params(
    top_p: Tensor,
    top_k: Tensor,
    infer_seed: Tensor,
    seq_lens_this_time: Tensor,
    cu_seqlens_q_output: Tensor,
    token_num_output: int,
    increment: int,
) -> list[Tensor]:
    """Repeats each sequence's options for its rows of logits, and advances `infer_seed` in place.

    Returns:
        `top_p`, `top_k` and a seed, each [O, 1]. A sequence's j-th row has its seed plus 4j, and
        all B seeds then grow by `increment`, modulo 2^63 - 2. A row of no sequence gets zeros.

    Example:
        >>> import numpy as np
        >>> seeds, layout = np.int64([10, 70]), (np.int32([1, 2]), np.int32([0, 1, 3]))
        >>> own = build_sampling_params(np.float32([1, 1]), np.int64([5, 0]), seeds, *layout, 3, 8)
        >>> own[2].ravel().tolist(), seeds.tolist()
        ([10, 70, 74], [18, 78])
    """


@drop_in
@compiled(unused="max_seq_len")
def top_p_candidates(
    probs: Tensor,
    top_p: Tensor,
    batch_id_per_token_output: Tensor,
    candidates_len: int,
    max_seq_len: int,
) -> list[Tensor]:
    """Lists each row's likeliest tokens, until their sum reaches its sequence's `top_p`.

    Equal probabilities go by lower id. `candidates_len`, C, is 1 to 1,024. `max_seq_len` is not
    used.

    Returns:
        Probabilities [O, C] and ids [O, C], with 0 in unused slots, and lengths [O]. The length is
        C if that many fall short of `top_p`, and 0 for a row with a NaN or whose sequence is -1.

    Example:
        >>> import numpy as np
        >>> probs = np.float32([[0.25, 0.5, 0.125, 0.125]])
        >>> [x.tolist() for x in top_p_candidates(probs, np.float32([0.6]), np.int32([0]), 3, 0)]
        [[[0.5, 0.25, 0.0]], [[1, 0, 0]], [2]]
    """


@drop_in
@compiled(unused="max_seq_len verify_window")
def verify_draft_tokens(
    step_output_ids: Tensor,
    step_output_len: Tensor,
    step_input_ids: Tensor,
    target_tokens: Tensor | None,
    candidate_ids: Tensor | None,
    candidate_scores: Tensor | None,
    candidate_lens: Tensor | None,
    topp: Tensor,
    stop_flags: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_this_time: Tensor,
    end_tokens: Tensor,
    is_block_step: Tensor,
    cu_seqlens_q_output: Tensor,
    reasoning_status: Tensor,
    max_dec_len: Tensor,
    step_idx: Tensor,
    max_seq_len: int,
    verify_window: int,
    verify_strategy: int,
    reject_all: bool,
    accept_all: bool,
    *,
    seed: int | Tensor | None = None,
) -> None:
    """Writes each row's accepted drafts and one more token to `step_output_ids`, padded with -1.

    With `verify_strategy` 1 or 2, a draft is accepted if it is its row's target, and the last token
    is the next target. With 0 it is accepted if it is among `top_p_candidates`, from which the last
    token is drawn. That changes the text's distribution.

    A flagged or blocked row emits nothing. `reject_all`, a prefill and a `reasoning_status` of 1
    accept no draft. Otherwise `accept_all` accepts each, with 5 in place of an end token. An end
    token ends the row, and so does reaching `max_dec_len`, which turns the token into
    `end_tokens[0]`.

    `seed` is for strategy 0: one for each row, or one for all, or None to draw from the framework's
    generator. `max_seq_len` and `verify_window` are not used.

    Example:
        >>> import numpy as np
        >>> out, count = np.zeros((1, 4), np.int64), np.int32([0])
        >>> zero, no = np.int32([0]), np.array([False])
        >>> verify_draft_tokens(
        ...     out, count, np.int64([[7, 4, 5, 6]]), np.int64([4, 5, 9, 1]), None, None, None,
        ...     np.float32([1]), no, zero, np.int32([4]), np.int64([2]), no, zero, zero,
        ...     np.int64([99]), np.int64([0]), 0, 0, 2, False, False,
        ... )
        >>> out.tolist(), count.tolist()
        ([[4, 5, 9, -1]], [3])
    """


@drop_in
@compiled(unused="seq_lens_this_time")
def speculate_set_stop_value_multi_seqs(
    accept_tokens: Tensor,
    accept_num: Tensor,
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    end_ids: Tensor,
    min_tokens: Tensor,
) -> None:
    """Makes the first accepted token that follows a stop sequence `end_ids[0]`, and the row's last.

    A sequence that ends on the last accepted token is caught in the next step. A row is left alone
    if it is flagged, or if `step_idx + accept_num < min_tokens`. `seq_lens_this_time` is not used.

    Example:
        >>> import numpy as np
        >>> tokens, count, one = np.int64([[6, 7, 3]]), np.int32([3]), np.int64([1])
        >>> speculate_set_stop_value_multi_seqs(
        ...     tokens, count, np.int64([[8, 5]]), one, one, np.array([False]), np.int32([3]),
        ...     np.int64([[[5, 6]]]), np.int32([[2]]), np.int64([2]), one,
        ... )
        >>> tokens.tolist(), count.tolist()
        ([[6, 2, 3]], [2])
    """


@drop_in
@compiled()
def unified_update_model_status(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    has_running_seqs: Tensor,
    step_input_ids: Tensor,
    step_output_ids: Tensor,
    step_output_len: Tensor,
    stop_flags: Tensor,
    seq_lens_this_time: Tensor,
    is_paused: Tensor,
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    end_tokens: Tensor,
    max_dec_len: Tensor,
) -> None:
    """Appends each running row's output to `token_ids_all`, and advances its lengths, all in place.

    The output is cut after an end token or at `max_dec_len`, where its last token becomes
    `end_tokens[0]`, and the row is then flagged. The last token kept goes to `step_input_ids[:,
    0]`. Tokens past the buffer's end are not stored, and a row that runs on after that is bad
    input. A row of the batch that was flagged or paused is flagged and gets lengths of 0.
    `has_running_seqs` may be on the CPU, at the cost of a sync.

    Example:
        >>> import numpy as np
        >>> ids, step, flag = np.int64([[8, 8, 7, -1, -1]]), np.int64([1]), np.array([False])
        >>> encoder, decoder, count, this = np.int32([[0], [2], [3], [3]])
        >>> unified_update_model_status(
        ...     encoder, decoder, np.array([True]), np.int64([[7]]), np.int64([[4, 2, 9]]),
        ...     count, flag, this, np.array([False]), ids, np.int64([2]), step, np.int64([2]),
        ...     np.int64([9]),
        ... )
        >>> ids.tolist(), step.item(), flag.item()
        ([[8, 8, 7, 4, 2]], 3, True)
    """
