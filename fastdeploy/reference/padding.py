"""References for `fastdeploy.ops.gpu.padding`."""

from typing import Any

import numpy as np

from ._types import Array


def rebuild_padding(
    tmp_out: Array,
    cu_seqlens_q: Array,
    seq_len_this_time: Array,
    seq_lens_decoder: Array,
    seq_lens_encoder: Array,
    output_padding_offset: Array | None = None,
    first_token_out: Any = None,
    max_input_length: Any = None,
    enable_logprob: bool | None = None,
    *,
    num_tokens: int | None = None,
) -> Array:
    if max_input_length is None:  # the form with 7 arguments
        first_token_out, max_input_length = None, first_token_out
    starts = cu_seqlens_q.ravel()[:-1].tolist()
    this, decoder, encoder = (
        lengths.ravel()[: len(starts)].tolist()
        for lengths in (seq_len_this_time, seq_lens_decoder, seq_lens_encoder)
    )
    skipped = [max(length - 1, 0) for length in encoder]
    idle = [t == 0 or d == e == 0 for t, d, e in zip(this, decoder, encoder, strict=True)]

    if output_padding_offset is None:
        places = [(b, 0) for b in range(len(starts))]
    else:
        offsets = output_padding_offset.ravel().tolist()
        rows = len(tmp_out) - sum(skipped) if num_tokens is None else num_tokens
        places = [divmod(r + offsets[r], max_input_length) for r in range(rows)]
        if first_token_out is not None and enable_logprob:
            for b, start in enumerate(starts):
                if skipped[b] and not idle[b]:
                    first_token_out[b] = tmp_out[start + skipped[b] - 1]

    out = np.zeros((len(places), tmp_out.shape[1]), tmp_out.dtype)
    for r, (b, j) in enumerate(places):
        if not idle[b]:
            out[r] = tmp_out[starts[b] + skipped[b] + j]
    return out


def _pack(
    rows: list[list[int]], width: int, cum_offsets: Array, tokens: int, lengths: Array
) -> list[Array]:
    padding = cum_offsets.ravel().tolist()
    boundaries = [0] + [(b + 1) * width - padding[b] for b in range(lengths.size)]
    ids = np.zeros(tokens, np.int64)
    batch_ids = np.zeros(tokens, np.int32)
    for b, length in enumerate(lengths.ravel().tolist()):
        ids[boundaries[b] :] = batch_ids[boundaries[b] :] = 0
        span = slice(boundaries[b], boundaries[b] + length)
        ids[span] = (rows[b] + [0] * length)[:length]
        batch_ids[span] = b
    return [ids, batch_ids, np.array(boundaries, np.int32), np.array(boundaries, np.int32)]


def get_padding_offset(
    input_ids: Array,
    cum_offsets: Array,
    token_num: Array,
    seq_lens_this_time: Array,
    *,
    num_tokens: int | None = None,
) -> list[Array]:
    tokens = token_num.item() if num_tokens is None else num_tokens
    return _pack(input_ids.tolist(), input_ids.shape[1], cum_offsets, tokens, seq_lens_this_time)


def speculate_get_padding_offset(
    input_ids: Array,
    draft_tokens: Array,
    cum_offsets: Array,
    token_num: Array,
    seq_lens_this_time: Array,
    seq_lens_encoder: Array,
    *,
    num_tokens: int | None = None,
) -> list[Array]:
    tokens = token_num.item() if num_tokens is None else num_tokens
    rows = [
        (input_ids if seq_lens_encoder.ravel()[b] > 0 else draft_tokens)[b].tolist()
        for b in range(seq_lens_this_time.size)
    ]
    return _pack(rows, input_ids.shape[1], cum_offsets, tokens, seq_lens_this_time)
