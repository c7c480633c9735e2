// get_token_penalty_multi_scores: penalties, temperature and bans, applied to logits in place.
//
// Both kernels cut a row into spans. They first gather what the row's id lists say about each token
// of a span into a small table of marks, then pass over the logits once. So there are no [B, V]
// counts, and each logit is rounded to its dtype once.
#pragma once

#include "core/views.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

// Three flags, and above them the number of times that the token was generated.
using Mark = uint32_t;
inline constexpr Mark kInPrompt = 1, kEarlyEnd = 2, kBanned = 4, kGeneratedOnce = 8;
inline constexpr int64_t kLongestHistory = UINT32_MAX / kGeneratedOnce;

struct RowPenalty {
  static constexpr float kBannedLogit = -1e10f;  // -inf once rounded to float16

  float repetition, frequency, presence, temperature, early_end_logit;

  // Chosen by a mask: a CPU would mispredict a branch for half the tokens.
  FD_SHARED float repeated(float logit) const {
    const int32_t is_negative = -int32_t{logit < 0};
    return bit_cast<float>((bit_cast<int32_t>(logit * repetition) & is_negative) |
                           (bit_cast<int32_t>(logit / repetition) & ~is_negative));
  }

  FD_SHARED float apply(float logit, Mark mark) const {
    if (mark & kBanned) return kBannedLogit;
    if (mark & kEarlyEnd) logit = early_end_logit;
    if (mark & ~kEarlyEnd) logit = repeated(logit);
    if (const Mark count = mark / kGeneratedOnce) {
      logit -= static_cast<float>(count) * frequency + presence;
    }
    return logit / temperature;
  }
};

struct PenaltyParams {
  AnyMatrix logits;
  Matrix<const int64_t> pre_ids, prompt_ids, bad_tokens;
  Vector<const int64_t> prompt_len, cur_len, min_len, eos_ids;
  AnyVector repetition, frequency, presence, temperature;

  FD_SHARED RowPenalty penalty(int64_t row) const {
    const float scale = temperature.real(row);
    return {repetition.real(row), frequency.real(row), presence.real(row), scale == 0 ? 1 : scale,
            logits.dtype == DType::kFloat16 ? -1e4f : RowPenalty::kBannedLogit};
  }

  // Calls `visit(ids, mark)` for each list of ids that applies to the row.
  template <class Visit>
  FD_SHARED void for_each_list(int64_t row, const Visit& visit) const {
    visit(bad_tokens[row], kBanned);
    const int64_t length = cur_len[row];
    if (length < 0) return;
    if (length < min_len[row]) visit(eos_ids, kEarlyEnd);
    Vector<const int64_t> prompt = prompt_ids[row];
    prompt.size = lesser(prompt.size, greater<int64_t>(prompt_len[row], 0));
    visit(prompt, kInPrompt);
    visit(pre_ids[row], kGeneratedOnce);
  }
};

template <Isa>
void run_simd(const PenaltyParams& params);
void run_cuda(const PenaltyParams& params, Gpu& gpu);

}  // namespace fd
