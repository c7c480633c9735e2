"""References for `fastdeploy.ops.gpu.decode`. They write in place, as the ops do."""

import numpy as np

from ._types import Array


def _counts(ids: Array, vocab_size: int) -> Array:
    return np.bincount(ids[(ids >= 0) & (ids < vocab_size)], minlength=vocab_size)


@np.errstate(all="ignore")
def get_token_penalty_multi_scores(
    pre_ids: Array,
    prompt_ids: Array,
    prompt_len: Array,
    logits: Array,
    penalty_scores: Array,
    frequency_scores: Array,
    presence_scores: Array,
    temperatures: Array,
    bad_tokens: Array,
    cur_len: Array,
    min_len: Array,
    eos_token_id: Array,
) -> Array:
    """In float32, not float64: the op is defined by those roundings, and matches bit for bit."""
    vocab_size = logits.shape[1]
    bad_lists = np.atleast_2d(bad_tokens)
    for b in range(len(logits)):
        row = logits[b].astype(np.float32)
        repetition, frequency, presence, temperature = (
            np.float32(scores.flat[b])
            for scores in (penalty_scores, frequency_scores, presence_scores, temperatures)
        )
        if cur_len.flat[b] >= 0:
            if cur_len.flat[b] < min_len.flat[b]:
                is_end = _counts(eos_token_id, vocab_size) > 0
                row[is_end] = -1e4 if logits.dtype == np.float16 else -1e10
            generated = _counts(pre_ids[b], vocab_size).astype(np.float32)
            prompted = _counts(prompt_ids[b, : max(prompt_len.flat[b], 0)], vocab_size)
            repeated = np.where(row < 0, row * repetition, row / repetition)
            row = np.where(generated + prompted > 0, repeated, row)
            row = np.where(generated > 0, row - (generated * frequency + presence), row)
        if temperature != 0:
            row /= temperature
        row[_counts(bad_lists[b if len(bad_lists) > 1 else 0], vocab_size) > 0] = -1e10
        logits[b] = row
    return logits


def set_value_by_flags_and_idx(
    pre_ids_all: Array,
    input_ids: Array,
    seq_lens_this_time: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    step_idx: Array,
    stop_flags: Array,
) -> None:
    for b in range(len(seq_lens_this_time)):
        encoder, decoder, step = (
            seq_lens_encoder.flat[b],
            seq_lens_decoder.flat[b],
            step_idx.flat[b],
        )
        if stop_flags.flat[b] or encoder == decoder == 0 or step <= 0:
            continue
        pre_ids_all[b, step] = input_ids[b, encoder - 1 if encoder > 0 else 0]


def set_stop_value_multi_ends(
    topk_ids: Array,
    stop_flags: Array,
    seq_lens: Array,
    end_ids: Array,
    next_tokens: Array,
    pre_ids: Array,
    step_idx: Array,
    stop_seqs: Array,
    stop_seqs_len: Array,
    beam_search: bool,
    *,
    prefill_one_step_stop: bool = False,
) -> None:
    def finish(b: int) -> None:
        stop_flags[b] = True
        topk_ids[b] = next_tokens[b] = end_ids.flat[0]

    for b in range(len(topk_ids)):
        sampled_end = not beam_search and topk_ids.flat[b] in end_ids
        if prefill_one_step_stop:
            stop_flags[b] = True
            if seq_lens.flat[b] == 0:
                topk_ids[b] = -1
            elif sampled_end:
                finish(b)
            next_tokens[b] = topk_ids.flat[b]
        elif stop_flags.flat[b] and seq_lens.flat[b] == 0:
            topk_ids[b] = -1
        elif stop_flags.flat[b] or sampled_end:
            finish(b)
        else:
            next_tokens[b] = topk_ids.flat[b]

        history = pre_ids[b, : max(step_idx.flat[b], 0)].tolist()
        for ids, length in zip(stop_seqs[b].tolist(), stop_seqs_len[b].tolist(), strict=True):
            if 0 < length <= len(ids) and history[-length:] == ids[:length]:
                finish(b)


def update_inputs(
    stop_flags: Array,
    not_need_stop: Array,
    seq_lens_this_time: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    input_ids: Array,
    stop_nums: Array,
    next_tokens: Array,
    is_block_step: Array,
) -> None:
    batch = len(seq_lens_this_time)
    for b in range(batch):
        if stop_flags.flat[b]:
            seq_lens_this_time[b] = seq_lens_decoder[b] = 0
        else:
            seq_lens_this_time[b] = 1
            seq_lens_decoder[b] += seq_lens_encoder.flat[b] if seq_lens_encoder.flat[b] > 0 else 1
        seq_lens_encoder[b] = 0
        input_ids[b, 0] = next_tokens.flat[b]
    done = [
        b >= batch or (bool(stop_flags.flat[b]) and not is_block_step.flat[b])
        for b in range(len(stop_flags))
    ]
    not_need_stop[0] = sum(done) < stop_nums.item()


def update_inputs_v1(
    stop_flags: Array,
    not_need_stop: Array,
    seq_lens_this_time: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    step_seq_lens_decoder: Array,
    prompt_lens: Array,
    topk_ids: Array,
    input_ids: Array,
    block_tables: Array,
    next_tokens: Array,
    is_block_step: Array,
    block_size: int,
    *,
    prefill_one_step_stop: bool = False,
) -> None:
    batch = len(seq_lens_this_time)
    for b in range(batch):
        length = int(seq_lens_this_time.flat[b] + seq_lens_decoder.flat[b])
        was_stopped, stop_flags[b] = stop_flags.flat[b], True
        seq_lens_this_time[b] = seq_lens_encoder[b] = seq_lens_decoder[b] = 0
        if not was_stopped and length < prompt_lens.flat[b]:
            topk_ids[b] = -1
        elif not was_stopped and not prefill_one_step_stop:
            input_ids[b, 0] = next_tokens.flat[b]
            if block_tables[b, length // block_size :][:1].tolist() in ([], [-1]):
                step_seq_lens_decoder[b], is_block_step[b] = length, True
            else:
                stop_flags[b], seq_lens_this_time[b], seq_lens_decoder[b] = False, 1, length
    not_need_stop[0] = not stop_flags[:batch].all()
