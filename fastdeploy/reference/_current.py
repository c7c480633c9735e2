"""References for `fastdeploy.ops.gpu._current`, by way of those for the older forms.

Its last lines give each op's forms their one public name.
"""

from __future__ import annotations

import numpy as np

from .._forms import with_forms
from . import decode, padding, speculation
from ._types import Array


def history_of(token_ids_all: Array, prompt_lens: Array, b: int) -> Array:
    return token_ids_all[b, prompt_lens.flat[b] :]


def _histories(token_ids_all: Array, prompt_lens: Array, batch: int, first: int = 0) -> Array:
    """The older forms' `pre_ids`, with the ids from column `first` on."""
    rows = np.full((batch, first + token_ids_all.shape[1]), -1)
    for b in range(batch):
        history = history_of(token_ids_all, prompt_lens, b)
        rows[b, first : first + len(history)] = history
    return rows


def bad_lists(bad_tokens: Array, lengths: Array, batch: int) -> Array:
    lists = np.atleast_2d(bad_tokens)
    lists = lists.repeat(batch, axis=0) if len(lists) == 1 else lists[:batch]
    return np.where(np.arange(lists.shape[1]) < lengths.reshape(-1, 1)[:batch], lists, -1)


def get_padding_offset_2026(
    input_ids: Array,
    seq_lens_this_time: Array,
    draft_tokens: Array | None,
    seq_lens_encoder: Array | None,
    token_num: int,
) -> list[Array]:
    lengths = seq_lens_this_time.ravel().tolist() if token_num else [0] * seq_lens_this_time.size
    ids, rows = [], []
    for b, length in enumerate(lengths):
        source = input_ids
        if draft_tokens is not None and seq_lens_encoder is not None:
            source = input_ids if seq_lens_encoder.flat[b] > 0 else draft_tokens
        ids += source[b, :length].tolist()
        rows += [b] * length
    spare, starts = token_num - len(ids), np.cumsum([0, *lengths], dtype=np.int32)
    return [
        np.array(ids + [2] * spare, np.int64),
        np.array(rows + [-1] * spare, np.int32),
        starts,
        starts,
    ]


def get_padding_offset_with_past(
    input_ids: Array,
    seq_lens_this_time: Array,
    draft_tokens: Array | None,
    seq_lens_encoder: Array | None,
    seq_lens_decoder: Array | None,
    token_num: int,
) -> list[Array]:
    packed = get_padding_offset_2026(
        input_ids, seq_lens_this_time, draft_tokens, seq_lens_encoder, token_num
    )
    if seq_lens_decoder is not None and token_num:
        past = seq_lens_decoder.ravel()[: seq_lens_this_time.size].clip(0)
        ends = packed[2] + np.cumsum([0, *past], dtype=np.int64)
        packed[3] = ends.clip(max=2**31 - 1).astype(np.int32)
    return packed


def rebuild_padding_2026(
    tmp_out: Array,
    cu_seqlens_q: Array,
    seq_len_this_time: Array,
    seq_lens_decoder: Array,
    seq_lens_encoder: Array,
    batch_id_per_token_output: Array | None,
    cu_seqlens_q_output: Array | None,
    first_token_out: Array | None,
    enable_logprob: bool,
) -> Array:
    lengths = seq_len_this_time, seq_lens_decoder, seq_lens_encoder
    if batch_id_per_token_output is None or cu_seqlens_q_output is None:
        return padding.rebuild_padding(tmp_out, cu_seqlens_q, *lengths)
    starts = cu_seqlens_q.ravel().tolist()[:-1]
    this, decoder, encoder = (each.ravel().tolist() for each in lengths)
    runs = [this[b] != 0 and (decoder[b] != 0 or encoder[b] != 0) for b in range(len(starts))]
    for b, start in enumerate(starts):
        if first_token_out is not None and enable_logprob and runs[b] and encoder[b] > 1:
            first_token_out[b] = tmp_out[start + encoder[b] - 2]
    out = np.zeros((batch_id_per_token_output.size, tmp_out.shape[1]), tmp_out.dtype)
    for r, b in enumerate(batch_id_per_token_output.ravel().tolist()):
        if b != -1 and runs[b]:
            place = encoder[b] - 1 if encoder[b] > 0 else r - int(cu_seqlens_q_output.flat[b])
            out[r] = tmp_out[starts[b] + place]
    return out


def set_value_by_flags_and_idx_2026(
    token_ids_all: Array,
    input_ids: Array,
    seq_lens_this_time: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    prompt_lens: Array,
    step_idx: Array,
    stop_flags: Array,
) -> None:
    rest = input_ids, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, step_idx, stop_flags
    for b in range(len(seq_lens_this_time)):
        history = history_of(token_ids_all, prompt_lens, b)[None]
        decode.set_value_by_flags_and_idx(history, *(each[b : b + 1] for each in rest))


def get_token_penalty_multi_scores_2026(
    token_ids_all: Array,
    logits: Array,
    penalty_scores: Array,
    frequency_scores: Array,
    presence_scores: Array,
    temperatures: Array,
    bad_tokens: Array,
    bad_tokens_lens: Array,
    prompt_lens: Array,
    cur_len: Array,
    min_len: Array,
    eos_token_id: Array,
) -> Array:
    batch = len(logits)
    history = _histories(token_ids_all, prompt_lens, batch), token_ids_all, prompt_lens
    scores = penalty_scores, frequency_scores, presence_scores, temperatures
    bans = bad_lists(bad_tokens, bad_tokens_lens, batch), cur_len, min_len, eos_token_id
    return decode.get_token_penalty_multi_scores(*history, logits, *scores, *bans)


def set_stop_value_multi_ends_2026(
    topk_ids: Array,
    stop_flags: Array,
    seq_lens: Array,
    end_ids: Array,
    next_tokens: Array,
    token_ids_all: Array,
    prompt_lens: Array,
    step_idx: Array,
    stop_seqs: Array,
    stop_seqs_len: Array,
    min_tokens: Array,
    beam_search: bool,
    *,
    prefill_one_step_stop: bool = False,
) -> None:
    for b in range(len(topk_ids)):
        row, is_early = slice(b, b + 1), bool(step_idx.flat[b] < min_tokens.flat[b])
        decode.set_stop_value_multi_ends(
            topk_ids[row], stop_flags[row], seq_lens[row], end_ids, next_tokens[row],
            history_of(token_ids_all, prompt_lens, b)[None], step_idx[row],
            stop_seqs[row], stop_seqs_len[row] * (not is_early), beam_search or is_early,
            prefill_one_step_stop=prefill_one_step_stop,
        )  # fmt: skip


def set_stop_value_multi_ends_with_min_tokens(
    topk_ids: Array,
    stop_flags: Array,
    seq_lens: Array,
    end_ids: Array,
    next_tokens: Array,
    pre_ids: Array,
    step_idx: Array,
    stop_seqs: Array,
    stop_seqs_len: Array,
    min_tokens: Array,
    beam_search: bool,
    *,
    prefill_one_step_stop: bool = False,
) -> None:
    set_stop_value_multi_ends_2026(
        topk_ids, stop_flags, seq_lens, end_ids, next_tokens, pre_ids, np.zeros_like(step_idx),
        step_idx, stop_seqs, stop_seqs_len, min_tokens, beam_search,
        prefill_one_step_stop=prefill_one_step_stop,
    )  # fmt: skip


def update_inputs_2026(
    stop_flags: Array,
    not_need_stop: Array,
    seq_lens_this_time: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    input_ids: Array,
    next_tokens: Array,
    is_block_step: Array,
) -> None:
    lengths = seq_lens_this_time, seq_lens_encoder, seq_lens_decoder
    slots = np.array([len(stop_flags)])
    decode.update_inputs(
        stop_flags, not_need_stop, *lengths, input_ids, slots, next_tokens, is_block_step
    )


def ngram_match_2026(
    token_ids_all: Array,
    prompt_lens: Array,
    step_idx: Array,
    draft_token_num: Array,
    draft_tokens: Array,
    seq_lens_this_time: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    max_dec_len: Array,
    max_ngram_size: int,
    max_draft_tokens: int,
    *,
    token_budget: int = 128,
) -> None:
    history = _histories(token_ids_all, prompt_lens, len(seq_lens_this_time), first=1)
    history[:, 0] = np.iinfo(np.int64).min + 3  # the older form's empty slot, which matches nothing
    speculation.ngram_match(
        token_ids_all, prompt_lens, history, step_idx, draft_token_num, draft_tokens,
        seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, max_dec_len, max_ngram_size,
        max_draft_tokens, token_budget=token_budget,
    )  # fmt: skip


def ngram_match_with_padding(
    token_ids_all: Array,
    prompt_lens: Array,
    step_idx: Array,
    draft_token_num: Array,
    draft_tokens: Array,
    seq_lens_this_time: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    max_dec_len: Array,
    max_ngram_size: int,
    max_draft_tokens: int,
    pad_to_max: bool,
    *,
    token_budget: int = 128,
) -> None:
    ngram_match_2026(
        token_ids_all, prompt_lens, step_idx, draft_token_num, draft_tokens, seq_lens_this_time,
        seq_lens_encoder, seq_lens_decoder, max_dec_len, max_ngram_size, max_draft_tokens,
        token_budget=token_budget,
    )  # fmt: skip
    for b, length in enumerate(seq_lens_this_time.ravel().tolist()):
        if pad_to_max and seq_lens_encoder.flat[b] <= 0 and 0 < length <= max_draft_tokens:
            draft_tokens[b, length : max_draft_tokens + 1] = draft_tokens[b, length - 1]
            seq_lens_this_time[b] = max_draft_tokens + 1


get_padding_offset = with_forms(
    padding.get_padding_offset, get_padding_offset_2026, get_padding_offset_with_past
)
rebuild_padding = with_forms(padding.rebuild_padding, rebuild_padding_2026)
set_value_by_flags_and_idx = with_forms(
    decode.set_value_by_flags_and_idx, set_value_by_flags_and_idx_2026
)
get_token_penalty_multi_scores = with_forms(
    decode.get_token_penalty_multi_scores, get_token_penalty_multi_scores_2026
)
set_stop_value_multi_ends = with_forms(
    decode.set_stop_value_multi_ends,
    set_stop_value_multi_ends_2026,
    set_stop_value_multi_ends_with_min_tokens,
)
update_inputs = with_forms(decode.update_inputs, update_inputs_2026)
ngram_match = with_forms(speculation.ngram_match, ngram_match_2026, ngram_match_with_padding)
