"""What each op computes, in plain NumPy: slow, obvious, and sharing no logic with the kernels."""

from ._current import (
    get_padding_offset,
    get_token_penalty_multi_scores,
    ngram_match,
    rebuild_padding,
    set_stop_value_multi_ends,
    set_value_by_flags_and_idx,
    update_inputs,
)
from .attention import cached_attention
from .decode import update_inputs_v1
from .embedding import embedding_gather
from .embedding_training import (
    embedding_gather_backward,
    embedding_norms,
    embedding_renorm,
)
from .mamba import causal_conv1d, gated_delta_rule, gated_rms_norm, selective_scan
from .matrices import linear
from .moe import moe_experts, moe_route
from .padding import speculate_get_padding_offset
from .probabilities import (
    min_p_sampling,
    rejection_top_p_sampling,
    top_k_renorm_probs,
    top_p_sampling,
)
from .quantized import dequantize_weight, quantize_weight, quantized_linear
from .sampling import (
    banned_next_ids,
    sample,
    sample_with_logprobs,
    sampling_distribution,
    token_logprobs,
    verify_drafts,
)
from .speculation import speculate_get_output_padding_offset, speculate_get_seq_lens_output
from .speculative_step import (
    build_sampling_params,
    speculate_get_token_penalty_multi_scores,
    speculate_pre_process,
    speculate_set_stop_value_multi_seqs,
    top_p_candidates,
    unified_update_model_status,
    verify_draft_tokens,
)

__all__ = [
    "banned_next_ids",
    "build_sampling_params",
    "cached_attention",
    "causal_conv1d",
    "dequantize_weight",
    "embedding_gather",
    "embedding_gather_backward",
    "embedding_norms",
    "embedding_renorm",
    "gated_delta_rule",
    "gated_rms_norm",
    "get_padding_offset",
    "get_token_penalty_multi_scores",
    "linear",
    "min_p_sampling",
    "moe_experts",
    "moe_route",
    "ngram_match",
    "quantize_weight",
    "quantized_linear",
    "rebuild_padding",
    "rejection_top_p_sampling",
    "sample",
    "sample_with_logprobs",
    "sampling_distribution",
    "selective_scan",
    "set_stop_value_multi_ends",
    "set_value_by_flags_and_idx",
    "speculate_get_output_padding_offset",
    "speculate_get_padding_offset",
    "speculate_get_seq_lens_output",
    "speculate_get_token_penalty_multi_scores",
    "speculate_pre_process",
    "speculate_set_stop_value_multi_seqs",
    "token_logprobs",
    "top_k_renorm_probs",
    "top_p_candidates",
    "top_p_sampling",
    "unified_update_model_status",
    "update_inputs",
    "update_inputs_v1",
    "verify_draft_tokens",
    "verify_drafts",
]
