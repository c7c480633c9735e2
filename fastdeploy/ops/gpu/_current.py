# mypy: disable-error-code="empty-body"
"""The forms of spring 2026 and their variants, for the ops that also have an older form.

`token_ids_all` is int64 [B, N]. A row has its prompt in the first `prompt_lens` columns, and then
its history of generated ids.
"""

from __future__ import annotations

from ..._binding import Tensor
from ._compiled import compiled


@compiled()
def get_padding_offset_2026(
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    draft_tokens: Tensor | None,
    seq_lens_encoder: Tensor | None,
    token_num: int,
) -> list[Tensor]:
    """It sums the lengths itself, and never syncs. With `draft_tokens`, rows that are not in
    prefill read from there. `token_num` may be more than the rows have: the spare slots then hold
    id 2 and row -1. If it is 0, every boundary is 0.
    """


@compiled()
def get_padding_offset_with_past(
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    draft_tokens: Tensor | None,
    seq_lens_encoder: Tensor | None,
    seq_lens_decoder: Tensor | None,
    token_num: int,
) -> list[Tensor]:
    """With `seq_lens_decoder`, `cu_seqlens_k` also counts each row's tokens of earlier steps."""


@compiled()
def rebuild_padding_2026(
    tmp_out: Tensor,
    cu_seqlens_q: Tensor,
    seq_len_this_time: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_encoder: Tensor,
    batch_id_per_token_output: Tensor | None,
    cu_seqlens_q_output: Tensor | None,
    first_token_out: Tensor | None,
    enable_logprob: bool,
) -> Tensor:
    """In a speculative step it takes two results of `speculate_pre_process`, and gives a row for
    each entry of `batch_id_per_token_output`, with no sync. An entry of -1 gives zeros.
    """


@compiled()
def set_value_by_flags_and_idx_2026(
    token_ids_all: Tensor,
    input_ids: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    stop_flags: Tensor,
) -> None:
    """It writes column `prompt_lens + step_idx` of `token_ids_all`."""


@compiled(returns="logits")
def get_token_penalty_multi_scores_2026(
    token_ids_all: Tensor,
    logits: Tensor,
    penalty_scores: Tensor,
    frequency_scores: Tensor,
    presence_scores: Tensor,
    temperatures: Tensor,
    bad_tokens: Tensor,
    bad_tokens_lens: Tensor,
    prompt_lens: Tensor,
    cur_len: Tensor,
    min_len: Tensor,
    eos_token_id: Tensor,
) -> Tensor:
    """The first `prompt_lens` columns of `token_ids_all` are the prompt, and all the rest are the
    generated ids. A row bans the first `bad_tokens_lens` of its `bad_tokens`.
    """


@compiled()
def set_stop_value_multi_ends_2026(
    topk_ids: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    end_ids: Tensor,
    next_tokens: Tensor,
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    min_tokens: Tensor,
    beam_search: bool,
    *,
    prefill_one_step_stop: bool = False,
) -> None:
    """The history follows the prompt in `token_ids_all`. While `step_idx < min_tokens`, neither an
    end token nor a stop sequence finishes a row.
    """


@compiled()
def set_stop_value_multi_ends_with_min_tokens(
    topk_ids: Tensor,
    stop_flags: Tensor,
    seq_lens: Tensor,
    end_ids: Tensor,
    next_tokens: Tensor,
    pre_ids: Tensor,
    step_idx: Tensor,
    stop_seqs: Tensor,
    stop_seqs_len: Tensor,
    min_tokens: Tensor,
    beam_search: bool,
    *,
    prefill_one_step_stop: bool = False,
) -> None:
    """It has the older form's `pre_ids`, and the current form's `min_tokens`."""


@compiled()
def update_inputs_2026(
    stop_flags: Tensor,
    not_need_stop: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    input_ids: Tensor,
    next_tokens: Tensor,
    is_block_step: Tensor,
) -> None:
    """It sets `not_need_stop` unless every slot is done."""


@compiled(unused="max_draft_tokens")
def ngram_match_2026(
    token_ids_all: Tensor,
    prompt_lens: Tensor,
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
    """The history follows the prompt in `token_ids_all`, with no empty slot: the latest token is in
    column `prompt_lens + step_idx - 1`.
    """


@compiled()
def ngram_match_with_padding(
    token_ids_all: Tensor,
    prompt_lens: Tensor,
    step_idx: Tensor,
    draft_token_num: Tensor,
    draft_tokens: Tensor,
    seq_lens_this_time: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    max_dec_len: Tensor,
    max_ngram_size: int,
    max_draft_tokens: int,
    pad_to_max: bool,
    *,
    token_budget: int = 128,
) -> None:
    """With `pad_to_max`, a decoding row repeats its last token until it has `max_draft_tokens`
    drafts, whatever the budget. Each step then has the same shape, as a CUDA graph needs.
    """
