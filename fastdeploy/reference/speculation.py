"""References for `fastdeploy.ops.gpu.speculation`."""

import numpy as np

from ._types import Array


def speculate_get_seq_lens_output(
    seq_lens_this_time: Array, seq_lens_encoder: Array, seq_lens_decoder: Array
) -> Array:
    this = seq_lens_this_time.ravel()
    is_prefill = seq_lens_encoder.ravel()[: len(this)] != 0
    return np.select([this == 0, is_prefill], [0, 1], this).astype(np.int32)


def speculate_get_output_padding_offset(
    output_cum_offsets_tmp: Array,
    out_token_num: Array,
    seq_lens_output: Array,
    max_seq_len: int,
    *,
    num_tokens: int | None = None,
) -> list[Array]:
    lengths = seq_lens_output.ravel().tolist()
    row_offsets = [0, *output_cum_offsets_tmp.ravel().tolist()][: len(lengths)]
    token_offsets = np.zeros(out_token_num.item() if num_tokens is None else num_tokens, np.int32)
    for b, (offset, length) in enumerate(zip(row_offsets, lengths, strict=True)):
        start = b * max_seq_len - offset
        token_offsets[start:] = 0
        token_offsets[start : start + length] = offset
    return [token_offsets, np.array(row_offsets, np.int32)]


def _continuation(prompt: list[int], history: list[int], max_ngram_size: int) -> list[int]:
    for size in range(min(max_ngram_size, len(history) - 1), 0, -1):
        pattern = history[-size:]
        for source in (prompt, history[:-1]):
            for start in range(len(source) - size):
                if source[start : start + size] == pattern:
                    return source[start + size :]
    return []


def ngram_match(
    input_ids: Array,
    input_ids_len: Array,
    pre_ids: Array,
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
    batch = len(seq_lens_this_time)
    prefills = seq_lens_encoder.ravel()[:batch] > 0
    decodes = ~prefills & (seq_lens_decoder.ravel()[:batch] != 0)
    for b in np.flatnonzero(~prefills):
        seq_lens_this_time[b] = decodes[b]
        room = token_budget - seq_lens_this_time[:b].sum() - decodes[b:].sum() - prefills.sum()
        if not decodes[b] or room <= 1:
            continue
        step = int(step_idx.flat[b])
        limit = min(draft_token_num.flat[b], int(max_dec_len.flat[b]) - step - 1, room)
        prompt = input_ids[b, : max(input_ids_len.flat[b], 0)].tolist()
        history = pre_ids[b, : max(step + 1, 0)].tolist()
        drafts = _continuation(prompt, history, max_ngram_size)[: max(limit, 0)]
        draft_tokens[b, 1 : 1 + len(drafts)] = drafts
        seq_lens_this_time[b] += len(drafts)
