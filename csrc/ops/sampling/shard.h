// One rank's part in sampling a row whose vocabulary is split over ranks.
//
// `draw` asks a row questions, and here each needs a collective to answer. So every launch replays
// `draw` from the start on the answers gathered so far. At the first new question it works out this
// shard's part of the answer, and stops.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/sampling/options.h"

namespace fd {

// A message is the token, or kPending, and then this rank's part of an answer.
inline constexpr int kAnswerSize = 7;
inline constexpr int64_t kPending = -2;

// The whole row, as `draw` sees it.
template <class Row>
struct ReplayedRow {
  Row& shard;
  Matrix<const int64_t> messages;  // this row's, round by round and rank by rank
  int64_t num_ranks;
  Vector<int64_t> reply;
  Key best;
  int64_t next = 0;
  bool is_pending = false;

  // Whether the question has been answered. If it is the first that has not, `work` replies.
  template <class Work>
  FD_TWIN bool ask(Work work) {
    next += num_ranks;
    if (next <= messages.rows) return true;
    if (!is_pending) work();
    is_pending = true;
    return false;
  }

  FD_TWIN void tell(int word, uint64_t value) {
    if (shard.leads()) reply.set(1 + word, static_cast<int64_t>(value));
  }

  FD_TWIN uint64_t heard(int64_t rank, int word) const {
    return messages[next - num_ranks + rank][1 + word];
  }

  FD_TWIN uint64_t sum_heard(int word) const {
    uint64_t sum = 0;
    for (int64_t rank = 0; rank < num_ranks; ++rank) sum += heard(rank, word);
    return sum;
  }

  template <class T>
  FD_TWIN decltype(auto) keep(const T& value) const {
    return shard.keep(value);
  }

  // With a question pending, the best token wins, which ends `draw`.
  FD_TWIN Entrant race(Key floor, const Track<LogitWeights>& track) {
    const bool is_answered = ask([&] {
      const Entrant local = shard.race(floor, track);
      tell(0, local.key);
      tell(1, bit_cast<uint32_t>(local.score));
    });
    if (!is_answered) return {0, best};
    Entrant winner;
    for (int64_t rank = 0; rank < num_ranks; ++rank) {
      const Entrant entrant{bit_cast<float>(static_cast<uint32_t>(heard(rank, 1))), heard(rank, 0)};
      if (winner < entrant) winner = entrant;
    }
    return winner;
  }

  template <class Weights>
  FD_TWIN Mass weigh(Key floor, Weights weights) {
    return ask([&] { tell(0, shard.weigh(floor, weights)); }) ? sum_heard(0) : 0;
  }

  // A floor that admits exactly k tokens, for a k too large to gather. Each round counts the tokens
  // above seven keys, which leaves an eighth of the range.
  FD_TWIN Key floor_of_top(int k) {
    Key low = kLowestFloor, end = best + 1;
    while (end - low > 1) {
      const Key first = low, step = ceil_div(end - low, kAnswerSize + 1);
      const bool is_answered = ask([&] {
        for (int i = 0; i < kAnswerSize; ++i) tell(i, shard.count(first + (i + 1) * step));
      });
      if (!is_answered) break;
      for (int i = 0; i < kAnswerSize && sum_heard(i) >= static_cast<uint64_t>(k); ++i) {
        low += step;
        if (sum_heard(i) == static_cast<uint64_t>(k)) return low;
      }
      end = lesser(end, low + step);
    }
    return low;
  }
};

struct ShardParams {
  AnyMatrix logits;
  SampleOptions options;
  int vocab_start;
  // Each row's first keys over all ranks, in order, and the messages since, as [rounds * ranks *
  // B]. Without the keys, the output is the seed that this rank drew, and then its own first keys.
  Matrix<const int64_t> top_keys, messages;
  int64_t num_ranks;
  Matrix<int64_t> out;

  RowsShape shape() const { return {logits.rows, logits.cols, options.num_edited_ids()}; }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    RowInput input{logits[item], vocab_start};
    DrawOptions given;
    const bool is_valid = options.read(row, item, {}, given, input.edits);
    const DrawOptions& draw_options = row.keep(given);
    const Key own_best = is_valid ? row.scan(input) : kNoKey;
    if (!row.continue_alone()) return;
    const Vector<int64_t> reply = out[item];
    if (top_keys.cols == 0) {
      if (row.leads()) reply.set(0, options.seed()[item]);
      return list_first_keys(row, own_best, {reply.data + 1, reply.size - 1});
    }

    if (row.leads()) {
      for (int word = 1; word < reply.size; ++word) reply.set(word, 0);
    }
    Matrix<const int64_t> own_messages = messages;
    if (messages.rows > 0) own_messages.data += item * messages.row_stride;
    own_messages.rows /= logits.rows;
    own_messages.row_stride *= logits.rows;

    const Vector<const int64_t> first_keys = top_keys[item];
    ReplayedRow<Row> whole{row, own_messages, num_ranks, reply, static_cast<Key>(first_keys[0])};
    const int64_t id = draw(whole, is_valid ? whole.best : kNoKey, draw_options, [&](int k) {
      return k <= first_keys.size ? greater<Key>(first_keys[k - 1], kLowestFloor)
                                  : whole.floor_of_top(k);
    });
    if (row.leads()) reply.set(0, whole.is_pending ? kPending : id);
  }

  template <class Row>
  FD_TWIN static void list_first_keys(Row& row, Key best, Vector<int64_t> keys) {
    const auto emit = [&](int rank, Key key) { keys.set(rank, static_cast<int64_t>(key)); };
    const int wanted = static_cast<int>(keys.size);
    const int found = is_token(best) ? emit_top(row, wanted, best, emit) : 0;
    row.for_each(wanted - found,
                 [&](int64_t i) { emit(found + i, best == kNanKey ? best : kNoKey); });
  }
};

template <Isa>
void run_simd(const ShardParams& params);
void run_cuda(const ShardParams& params, Gpu& gpu);

}  // namespace fd
