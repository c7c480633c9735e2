"""FastDeploy's ops around the draw of a token. All write in place.

B is the batch and V the vocabulary. Per-row tensors are [n] or [n, 1], and may have more than B
rows. Sequence lengths are int32; ids, steps and length limits are int64; flags are bool.
"""

from __future__ import annotations

from ..._binding import Tensor, call
from . import _current
from ._compiled import compiled
from ._drop_in import drop_in, or_current_form


@or_current_form(_current.get_token_penalty_multi_scores_2026)
def get_token_penalty_multi_scores(
    pre_ids: Tensor,
    prompt_ids: Tensor,
    prompt_len: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
) -> Tensor:
    """Applies penalties, temperature and bans to `logits` in place, and returns `logits`.

    The steps run in float32, in this order, and the result is rounded once:

    1. While `cur_len < min_len`, each end token's logit becomes -1e10 (-1e4 in float16).
    2. For a token in the prompt or in `pre_ids`, a negative logit is multiplied by the repetition
       penalty, and any other is divided by it.
    3. A token that occurs c > 0 times in `pre_ids` loses `c * frequency + presence`.
    4. The row is divided by its temperature, unless that is 0.
    5. Each bad token's logit becomes -1e10 (-inf in float16).

    Ids outside [0, V) are padding, anywhere in any list.

    Args:
        pre_ids: [B, N], the generated ids. All N columns count, whatever `cur_len` is.
        prompt_ids: [B, M].
        prompt_len: int64, how many of a row's `prompt_ids` count; M at most.
        logits: [B, V] in float32, float16 or bfloat16. The next four take any of those dtypes.
        penalty_scores: Each row's repetition penalty.
        frequency_scores: Its frequency penalty.
        presence_scores: Its presence penalty.
        temperatures: Its temperature.
        bad_tokens: [B, n], a list for each row; or one list for all rows, as [n] or [1, n].
        cur_len: The tokens generated so far. A negative value turns steps 1 to 3 off.
        min_len: The tokens to generate before an end token is allowed.
        eos_token_id: [n] or [n, 1], the end tokens of all rows.

    Example:
        >>> import numpy as np
        >>> logits = np.float32([[2, -1, 4, 1]])
        >>> history, prompt, bad = np.int64([[0, 0, -1]]), np.int64([[1]]), np.int64([3])
        >>> one, scores = np.int64([1]), np.float32([[2], [0.5], [0.25], [0.5]])
        >>> get_token_penalty_multi_scores(
        ...     history, prompt, one, logits, *scores, bad, one, one, np.int64([2])
        ... ).tolist()
        [[-0.5, -4.0, 8.0, -10000000000.0]]
    """
    call(
        "get_token_penalty_multi_scores",
        pre_ids,
        prompt_ids,
        prompt_len,
        logits,
        penalty_scores,
        frequency_scores,
        presence_scores,
        temperatures,
        bad_tokens,
        cur_len,
        min_len,
        eos_token_id,
    )
    return logits


@or_current_form(_current.set_value_by_flags_and_idx_2026)
def set_value_by_flags_and_idx(
    pre_ids_all: Tensor,
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
) -> None:
    """Records the token that each row feeds to the model, in column `step_idx` of its history.

    So generated token k, counted from 1, lands in column k. A row is left alone if it is stopped,
    if its encoder and decoder lengths are both 0, or if its `step_idx` is 0 or less.

    Args:
        pre_ids_all: [B, N], the history, written in place.
        input_ids: [B, L]. A prefill feeds its last prompt token, and a decode column 0.
        seq_lens_this_time: [B]. Only its size is used.
        seq_lens_encoder: Each row's prompt length during prefill, else 0; L at most.
        seq_lens_decoder: The tokens that it had before this step.
        step_idx: The tokens that it has generated; less than N.
        stop_flags: Whether it has stopped.

    Example:
        >>> import numpy as np
        >>> history, lengths = np.int64([[-1, 7, -1]]), np.int32([[1], [0], [5]])
        >>> set_value_by_flags_and_idx(
        ...     history, np.int64([[21]]), *lengths, np.int64([2]), np.array([False])
        ... )
        >>> history.tolist()
        [[-1, 7, 21]]
    """
    call(
        "set_value_by_flags_and_idx",
        pre_ids_all,
        input_ids,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        step_idx,
        stop_flags,
    )


@or_current_form(
    _current.set_stop_value_multi_ends_2026, _current.set_stop_value_multi_ends_with_min_tokens
)
def set_stop_value_multi_ends(
    topk_ids: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    end_ids: Tensor,
    next_tokens: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    beam_search: bool,
    *,
    prefill_one_step_stop: bool = False,
) -> None:
    """Finishes the rows that have ended, and copies the others' tokens to `next_tokens`.

    To finish a row is to set its flag and put `end_ids[0]` in `topk_ids` and `next_tokens`. That
    happens if it sampled an end token, if it was flagged already and ran in this step, or if
    `pre_ids[:step_idx]` ends with one of its stop sequences. Any other flagged row gets -1 in
    `topk_ids` and keeps its `next_tokens`.

    Args:
        topk_ids: [B] or [B, 1], the sampled tokens, written in place.
        stop_flags: Written in place.
        seq_lens: Each row's tokens in this step.
        end_ids: [n] with n >= 1, the end tokens of all rows.
        next_tokens: Written in place.
        pre_ids: [B, N], the history. The token just sampled is not in it yet, so a stop sequence
            is emitted whole and the token after it becomes the end token.
        step_idx: The tokens generated, counting this step's; N at most.
        stop_seqs: int64 [B, S, W], each row's own sequences.
        stop_seqs_len: int32 [B, S]. A length outside 1 to W never matches.
        beam_search: If true, an end token does not finish a row.
        prefill_one_step_stop: FastDeploy's `PREFILL_NODE_ONE_STEP_STOP`. Flags every row and passes
            its token on, or -1 where `seq_lens` is 0. End tokens and stop sequences still apply.

    Example:
        >>> import numpy as np
        >>> tokens, flags, out = np.int64([9, 6]), np.array([False, False]), np.int64([0, 0])
        >>> history, steps = np.full((2, 4), -1), np.int64([1, 1])
        >>> no_sequences = np.zeros((2, 0, 0), np.int64), np.zeros((2, 0), np.int32)
        >>> set_stop_value_multi_ends(
        ...     tokens, flags, np.int32([1, 1]), np.int64([2, 9]), out, history, steps,
        ...     *no_sequences, False,
        ... )
        >>> out.tolist(), flags.tolist()
        ([2, 6], [True, False])
    """
    call(
        "set_stop_value_multi_ends",
        topk_ids,
        stop_flags,
        seq_lens,
        end_ids,
        next_tokens,
        pre_ids,
        step_idx,
        stop_seqs,
        stop_seqs_len,
        beam_search,
        prefill_one_step_stop,
    )


@or_current_form(_current.update_inputs_2026)
def update_inputs(
    stop_flags: Tensor,
    not_need_stop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    input_ids: Tensor,
    stop_nums: Tensor,
    next_tokens: Tensor,
    is_block_step: Tensor,
) -> None:
    """Turns each running row into a decode of its next token, and idles each stopped row.

    Args:
        stop_flags: One for each slot of the engine. Slots past B count as done.
        not_need_stop: bool [1], set to whether fewer than `stop_nums` slots are done. If it is on
            the CPU and the rest are on a GPU, the call syncs, and its value is ready on return.
        seq_lens_this_time: [B]. Becomes 1, or 0 in a stopped row.
        seq_lens_encoder: Becomes 0.
        seq_lens_decoder: Grows by the prompt after a prefill, else by 1; 0 in a stopped row.
        input_ids: [B, L]. Column 0 gets `next_tokens`.
        stop_nums: int64 [1].
        next_tokens: Each row's next input.
        is_block_step: Marks a row that is stopped only to wait, and so is not done.

    Example:
        >>> import numpy as np
        >>> flags, busy = np.array([False, True]), np.array([False])
        >>> lengths, ids = np.int32([[3, 1], [3, 0], [0, 7]]), np.zeros((2, 3), np.int64)
        >>> update_inputs(
        ...     flags, busy, *lengths, ids, np.int64([2]), np.int64([7, 2]), np.zeros(2, bool)
        ... )
        >>> lengths.tolist(), ids[:, 0].tolist(), busy.item()
        ([[1, 0], [0, 0], [3, 0]], [7, 2], True)
    """
    call(
        "update_inputs",
        stop_flags,
        not_need_stop,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        input_ids,
        stop_nums,
        next_tokens,
        is_block_step,
    )


@drop_in
@compiled()
def update_inputs_v1(
    stop_flags: Tensor,
    not_need_stop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    step_seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    topk_ids: Tensor,
    input_ids: Tensor,
    block_tables: Tensor,
    next_tokens: Tensor,
    is_block_step: Tensor,
    block_size: int,
    *,
    prefill_one_step_stop: bool = False,
) -> None:
    """`update_inputs` for a scheduler that hands out prompts in chunks, and the cache in blocks.

    A running row adds this step's tokens to `seq_lens_decoder`, and decodes its `next_tokens`. It
    is flagged and idled instead if its prompt is unfinished, and its `topk_ids` becomes -1. It is
    also flagged and idled if its next block is -1 or past the end of `block_tables`: then
    `is_block_step` is set, and `step_seq_lens_decoder` keeps its length. `not_need_stop` says
    whether a row still runs.

    `prefill_one_step_stop` is FastDeploy's `PREFILL_NODE_ONE_STEP_STOP_V1`, which idles every row.

    Example:
        >>> import numpy as np
        >>> flag, blocked, busy = np.zeros((3, 1), bool)
        >>> lengths, ids = np.int32([[1], [0], [3], [0]]), np.int64([[0]])
        >>> update_inputs_v1(
        ...     flag, busy, *lengths, np.int64([2]), np.int64([8]), ids, np.int32([[0, -1]]),
        ...     np.int64([8]), blocked, 4,
        ... )
        >>> lengths.ravel().tolist(), blocked.item()
        ([0, 0, 0, 4], True)
    """
