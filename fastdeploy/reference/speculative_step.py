"""References for `fastdeploy.ops.gpu.speculative_step`. They write in place, as the ops do."""

from __future__ import annotations

import itertools

import numpy as np

from . import decode
from ._clocks import uniform
from ._current import bad_lists, get_padding_offset_2026, history_of
from ._types import Array

_SEEDS = 2**63 - 2


def speculate_pre_process(
    token_num: int,
    input_ids: Array,
    seq_lens_this_time: Array,
    draft_tokens: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
) -> list[Array]:
    packed = get_padding_offset_2026(
        input_ids, seq_lens_this_time, draft_tokens, seq_lens_encoder, token_num
    )
    this = np.diff(packed[2])
    counts = np.where(seq_lens_encoder.ravel()[: len(this)] != 0, np.minimum(this, 1), this)
    slots = len(this) * draft_tokens.shape[1]
    rows = [*np.repeat(np.arange(len(this)), counts), *[-1] * slots][:slots]
    starts = np.cumsum([0, *counts], dtype=np.int32)
    return [*packed, starts, np.array(rows, np.int32), starts[-1:]]


def speculate_get_token_penalty_multi_scores(
    token_ids_all: Array,
    prompt_lens: Array,
    logits: Array,
    penalty_scores: Array,
    frequency_scores: Array,
    presence_scores: Array,
    temperatures: Array,
    bad_tokens: Array,
    bad_tokens_lens: Array,
    cur_len: Array,
    min_len: Array,
    eos_token_id: Array,
    seq_lens_this_time: Array,
    batch_id_per_token_output: Array,
    cu_seqlens_q_output: Array,
    max_seq_len: int,
) -> Array:
    batch = len(seq_lens_this_time)
    bans = bad_lists(bad_tokens, bad_tokens_lens, batch)
    scores = penalty_scores, frequency_scores, presence_scores, temperatures
    for r, b in enumerate(batch_id_per_token_output.ravel().tolist()[: len(logits)]):
        if not 0 <= b < batch:
            continue
        length, place = int(cur_len.flat[b]), max(r - int(cu_seqlens_q_output.flat[b]), 0)
        history = history_of(token_ids_all, prompt_lens, b)[None, : max(length, 0)]
        ends = eos_token_id if length + place < int(min_len.flat[b]) else eos_token_id[:0]
        penalty, frequency, presence, temperature = (each[b:] for each in scores)
        decode.get_token_penalty_multi_scores(
            history, history, np.array([0]), logits[r : r + 1], penalty, frequency, presence,
            temperature, bans[b:], np.array([min(length, 0)]), np.array([1]), ends,
        )  # fmt: skip
    return logits


def build_sampling_params(
    top_p: Array,
    top_k: Array,
    infer_seed: Array,
    seq_lens_this_time: Array,
    cu_seqlens_q_output: Array,
    token_num_output: int,
    increment: int,
) -> list[Array]:
    own = [np.zeros((token_num_output, 1), each.dtype) for each in (top_p, top_k, infer_seed)]
    starts = cu_seqlens_q_output.ravel().tolist()
    for b in range(len(seq_lens_this_time)):
        seed = int(infer_seed.flat[b])
        for j, r in enumerate(range(starts[b], min(starts[b + 1], token_num_output))):
            own[0][r], own[1][r], own[2][r] = top_p.flat[b], top_k.flat[b], (seed + 4 * j) % _SEEDS
        infer_seed[b] = (seed + increment) % _SEEDS
    return own


def top_p_candidates(
    probs: Array,
    top_p: Array,
    batch_id_per_token_output: Array,
    candidates_len: int,
    max_seq_len: int,
) -> list[Array]:
    scores, ids = (np.zeros((len(probs), candidates_len), t) for t in (probs.dtype, np.int64))
    lengths = np.zeros(len(probs), np.int32)
    for r, row in enumerate(probs.astype(np.float32)):
        b = batch_id_per_token_output.flat[r]
        if np.isnan(row).any() or not 0 <= b < len(top_p):
            continue
        order = np.argsort(-row, kind="stable")[: min(candidates_len, (row > -np.inf).sum())]
        is_enough = np.cumsum(row[order]) >= np.float32(top_p.flat[b])
        order = order[: is_enough.argmax() + 1] if is_enough.any() else order
        scores[r, : len(order)], ids[r, : len(order)], lengths[r] = row[order], order, len(order)
    return [scores, ids, lengths]


def verify_draft_tokens(
    step_output_ids: Array,
    step_output_len: Array,
    step_input_ids: Array,
    target_tokens: Array,
    candidate_ids: Array,
    candidate_scores: Array,
    candidate_lens: Array,
    topp: Array,
    stop_flags: Array,
    seq_lens_encoder: Array,
    seq_lens_this_time: Array,
    end_tokens: Array,
    is_block_step: Array,
    cu_seqlens_q_output: Array,
    reasoning_status: Array,
    max_dec_len: Array,
    step_idx: Array,
    max_seq_len: int,
    verify_window: int,
    verify_strategy: int,
    reject_all: bool,
    accept_all: bool,
    *,
    seed: int | Array = 0,
) -> None:
    def choices(b: int, j: int, r: int) -> tuple[list[int], int]:
        """The drafts that are accepted at this place, and the token if none is."""
        if verify_strategy != 0:
            return [target_tokens.flat[r]], target_tokens.flat[r]
        ids = candidate_ids[r, : max(candidate_lens.flat[r], 0)].tolist()
        key, stream = (int(np.ravel(seed)[b]), 0) if np.ndim(seed) else (int(seed), b)
        drawn = np.float32(uniform(0, key, int(step_idx.flat[b]) + j, stream)) * topp.flat[b]
        is_enough = np.cumsum(candidate_scores[r, : len(ids)]) >= drawn
        return ids, candidate_ids[r, is_enough.argmax() if ids else 0]

    step_output_ids[:], step_output_len[: len(step_output_ids)] = -1, 0
    for b, this in enumerate(seq_lens_this_time.ravel().tolist()):
        if stop_flags.flat[b] or is_block_step.flat[b]:
            continue
        takes_none = reject_all or seq_lens_encoder.flat[b] != 0 or reasoning_status.flat[b] == 1
        drafts = [] if takes_none else step_input_ids[b, 1 : max(this, 0)].tolist()
        rows = range(
            cu_seqlens_q_output.flat[b], len(target_tokens if verify_strategy else candidate_ids)
        )
        for j, (r, draft) in enumerate(zip(rows, [*drafts, None], strict=False)):
            accepted, token = choices(b, j, r)
            if is_accepted := draft is not None and (accept_all or draft in accepted):
                token = 5 if accept_all and draft in end_tokens else draft
            if token not in end_tokens and int(step_idx.flat[b]) + j + 1 >= int(
                max_dec_len.flat[b]
            ):
                token = end_tokens.flat[0]
            step_output_ids[b, j], step_output_len[b] = token, j + 1
            if token in end_tokens or not is_accepted:
                break


def speculate_set_stop_value_multi_seqs(
    accept_tokens: Array,
    accept_num: Array,
    token_ids_all: Array,
    prompt_lens: Array,
    step_idx: Array,
    stop_flags: Array,
    seq_lens_this_time: Array,
    stop_seqs: Array,
    stop_seqs_len: Array,
    end_ids: Array,
    min_tokens: Array,
) -> None:
    for b in range(len(accept_tokens)):
        history = history_of(token_ids_all, prompt_lens, b).tolist()
        step, count = int(step_idx.flat[b]), int(accept_num.flat[b])
        if stop_flags.flat[b] or not 0 <= step <= len(history) or step + count < min_tokens.flat[b]:
            continue
        given = zip(stop_seqs[b].tolist(), stop_seqs_len[b].tolist(), strict=True)
        sequences = [ids[:length] for ids, length in given if 0 < length <= len(ids)]
        for c, sequence in itertools.product(range(max(count, 1)), sequences):
            if (history[:step] + accept_tokens[b, :c].tolist())[-len(sequence) :] == sequence:
                accept_tokens[b, c], accept_num[b] = end_ids.flat[0], c + 1
                break


def unified_update_model_status(
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    has_running_seqs: Array,
    step_input_ids: Array,
    step_output_ids: Array,
    step_output_len: Array,
    stop_flags: Array,
    seq_lens_this_time: Array,
    is_paused: Array,
    token_ids_all: Array,
    prompt_lens: Array,
    step_idx: Array,
    end_tokens: Array,
    max_dec_len: Array,
) -> None:
    has_running_seqs[0] = False
    for b in range(len(stop_flags)):
        if stop_flags.flat[b] or is_paused.flat[b]:
            if b < len(seq_lens_this_time):
                stop_flags[b] = True
                seq_lens_this_time[b] = seq_lens_encoder[b] = seq_lens_decoder[b] = step_output_len[
                    b
                ] = 0
            continue
        history, kept = history_of(token_ids_all, prompt_lens, b), 0
        while kept < step_output_len.flat[b] and not stop_flags.flat[b]:
            step = step_idx.flat[b]
            if step_output_ids[b, kept] not in end_tokens and step + 1 >= max_dec_len.flat[b]:
                step_output_ids[b, kept] = end_tokens.flat[0]
            history[step : step + 1] = step_input_ids[b, 0] = token = step_output_ids[b, kept]
            stop_flags[b], step_idx[b], kept = token in end_tokens, step + 1, kept + 1
        step_output_len[b] = kept
        seq_lens_decoder[b] += seq_lens_encoder.flat[b] or (kept if seq_lens_decoder.flat[b] else 0)
        seq_lens_encoder[b] = 0
        has_running_seqs[0] |= not stop_flags.flat[b]
