// ngram_match: draft the tokens that followed an earlier occurrence of a row's latest ones.
//
// Rows search independently, for n-grams of every size at once. Only the shared budget ties them
// together, and that is a running sum: see `commit`.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/decode/generated.h"

namespace fd {

// Bounds the work on a text that repeats one token.
inline constexpr int64_t kLongestNgram = 1024;

// An occurrence of the last `length` tokens. Positions count through the prompt, then the history.
struct Match {
  int64_t length, end;

  // The greater is preferred.
  FD_SHARED bool operator<(const Match& other) const {
    return length != other.length ? length < other.length : end > other.end;
  }
};

// What one row searches, and for what. A row that may not draft has nothing to search.
struct Search {
  Vector<const int64_t> prompt{}, history{};  // the newest token lies just past the history
  int64_t longest = 0, most_drafts = 0;

  FD_SHARED int64_t recent(int64_t age) const { return history[history.size - age]; }

  // How many of the latest tokens also end at `source[end]`.
  FD_SHARED int64_t match_length(Vector<const int64_t> source, int64_t end) const {
    const int64_t limit = lesser(longest, end + 1);
    int64_t length = 0;
    while (length < limit && source[end - length] == recent(length)) ++length;
    return length;
  }

  FD_SHARED Vector<const int64_t> drafts(Match match) const {
    if (match.length == 0) return {};
    const bool is_in_prompt = match.end < prompt.size;
    const Vector<const int64_t> source = is_in_prompt ? prompt : history;
    const int64_t first = match.end - (is_in_prompt ? 0 : prompt.size) + 1;
    return {source.data + first * source.stride, lesser(source.size - first, most_drafts),
            source.stride};
  }
};

struct NgramParams {
  Matrix<const int64_t> input_ids;
  Generated<const int64_t> pre_ids;
  Vector<const int64_t> input_ids_len, step_idx, max_dec_len;
  Vector<const int32_t> draft_token_num, encoder, decoder;
  Matrix<int64_t> draft_tokens;
  Vector<int32_t> this_time;
  int64_t max_ngram_size, budget;
  int64_t fewest_drafts;  // a decoding row with fewer repeats its last token
  int first_column;       // of the generated ids: 1 in the older form, which leaves a slot empty
  Alarm bad_prompt_len, bad_step, bad_draft_count;

  FD_SHARED bool is_prefill(int64_t row) const { return encoder[row] > 0; }
  FD_SHARED bool is_decode(int64_t row) const { return !is_prefill(row) && decoder[row] != 0; }
  FD_SHARED bool is_active(int64_t row) const { return is_prefill(row) || decoder[row] != 0; }

  FD_SHARED Search search(int64_t row) const {
    const int64_t step = step_idx[row], prompt_size = greater<int64_t>(input_ids_len[row], 0);
    const int64_t asked = draft_token_num[row];
    const Vector<const int64_t> history = pre_ids[row];
    if (!is_decode(row)) return {};
    const bool fits = bad_prompt_len.check(prompt_size <= input_ids.cols) &&
                      bad_step.check(step <= history.size - first_column) &&
                      bad_draft_count.check(asked < draft_tokens.cols);
    if (!fits || step <= 0 || asked <= 0 || max_dec_len[row] <= step + 1) return {};
    return {{input_ids[row].data, prompt_size, input_ids.col_stride},
            {history.data, step - 1 + first_column, history.stride},
            lesser(max_ngram_size, step),
            lesser(asked, max_dec_len[row] - step - 1)};
  }

  // What the row takes from the budget beyond the one token kept for each active row, given room.
  FD_SHARED int64_t demand(int64_t row, Vector<const int64_t> drafts) const {
    return is_prefill(row) ? greater(this_time[row], 0) : drafts.size;
  }

  // `room` is the budget, less the active rows and the earlier rows' demands. Those rows may have
  // got less than they demanded, but then they left a room of 1 at most, which allows no drafts.
  FD_SHARED void commit(int64_t row, Vector<const int64_t> drafts, int64_t room) const {
    if (is_prefill(row)) return;
    int64_t count = room > 1 ? lesser(drafts.size, room) : 0;
    for (int64_t i = 0; i < count; ++i) draft_tokens[row].set(1 + i, drafts[i]);
    for (; is_decode(row) && count < fewest_drafts; ++count)
      draft_tokens[row].set(1 + count, draft_tokens[row][count]);
    this_time.set(row, static_cast<int32_t>(is_decode(row) + count));
  }
};

template <Isa>
void run_simd(const NgramParams& params);
void run_cuda(const NgramParams& params, Gpu& gpu);

}  // namespace fd
