// get_token_penalty_multi_scores: penalties, temperature and bans, applied to logits in place.
//
// Both kernels cut a row into spans. They first gather what the row's id lists say about each token
// of a span into a small table of marks, then pass over the logits once. So there are no [B, V]
// counts, and each logit is rounded to its dtype once.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/decode/generated.h"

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
  Generated<const int64_t> pre_ids;
  Matrix<const int64_t> prompt_ids, bad_tokens;  // the first is empty in a speculative step
  Vector<const int64_t> prompt_len, bad_lens;    // and the second, if all of each list counts
  Vector<const int64_t> cur_len, min_len, eos_ids;
  AnyVector repetition, frequency, presence, temperature;
  int64_t batch;
  // In a speculative step: the sequence of each row of logits, and the first row of each sequence.
  Vector<const int32_t> sequences, first_rows;
  Alarm bad_prompt_len, bad_cur_len;

  FD_SHARED bool is_speculative() const { return sequences.size > 0; }
  FD_SHARED int64_t sequence_of(int64_t row) const {
    return is_speculative() ? sequences[row] : row;
  }

  // A row of no sequence stays as it is.
  FD_SHARED RowPenalty penalty(int64_t row) const {
    const int64_t own = sequence_of(row);
    if (!within(own, batch)) return {.temperature = 1};
    const float scale = temperature.real(own);
    return {repetition.real(own), frequency.real(own), presence.real(own), scale == 0 ? 1 : scale,
            logits.dtype == DType::kFloat16 ? -1e4f : RowPenalty::kBannedLogit};
  }

  // Calls `visit(ids, mark)` for each list of ids that applies to the row.
  template <class Visit>
  FD_SHARED void for_each_list(int64_t row, const Visit& visit) const {
    const auto first = [](Vector<const int64_t> ids, int64_t count) {
      return ids.size = clamped(count, ids.size), ids;
    };
    const int64_t own = sequence_of(row);
    if (!within(own, batch)) return;
    visit(first(bad_tokens[own], bad_lens.size > 0 ? bad_lens[own] : bad_tokens.cols), kBanned);
    const int64_t length = cur_len[own], drafts = is_speculative() ? row - first_rows[own] : 0;
    if (length < 0) return;
    if (length < min_len[own] && drafts < min_len[own] - length) visit(eos_ids, kEarlyEnd);
    if (is_speculative()) {
      bad_cur_len.check(length <= pre_ids[own].size);
    } else {
      const int64_t count = prompt_len[own];
      bad_prompt_len.check(count <= prompt_ids.cols);
      visit(first(prompt_ids[own], count), kInPrompt);
    }
    visit(first(pre_ids[own], is_speculative() ? length : INT64_MAX), kGeneratedOnce);
  }
};

template <Isa>
void run_simd(const PenaltyParams& params);
void run_cuda(const PenaltyParams& params, Gpu& gpu);

}  // namespace fd
