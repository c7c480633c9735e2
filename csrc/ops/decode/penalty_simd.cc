#include <span>
#include <vector>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "ops/decode/penalty.h"

namespace fd {
namespace {

// Wide enough that common vocabularies are one span, and so read their history once.
constexpr int64_t kSpan = 1 << 18;

// The marked tokens of one span. Its cost follows their number, not the span's width.
class MarkedTokens {
 public:
  void mark(Vector<const int64_t> ids, Mark mark, int64_t first, int64_t width) {
    // A history buffer is mostly padding, which the sign bits give away many ids at a time.
    constexpr int kChunk = 32;
    for (int64_t begin = 0; begin < ids.size; begin += kChunk) {
      const int64_t end = lesser(begin + kChunk, ids.size);
      if (ids.stride == 1 && end - begin == kChunk) {
        int64_t common_bits = -1;
        for (int i = 0; i < kChunk; ++i) common_bits &= ids.data[begin + i];
        if (common_bits < 0) continue;
      }
      for (int64_t i = begin; i < end; ++i) {
        if (const int64_t id = ids[i]; id >= first && id - first < width) add(id - first, mark);
      }
    }
  }

  // Works out their new values from the unscaled logits, and clears their marks.
  template <class T>
  void penalise(Vector<T> logits, const RowPenalty& penalty) {
    for (auto& [col, value] : std::span(tokens_.data(), count_)) {
      value = penalty.apply(to_float(logits[col]), std::exchange(marks_[col], 0));
    }
  }

  template <class T>
  void write_back(Vector<T> logits) {
    for (const auto& [col, value] : std::span(tokens_.data(), count_))
      logits.set(col, from_float<T>(value));
    count_ = 0;
  }

 private:
  struct Token {
    int32_t col;
    float value;
  };

  void add(int64_t col, Mark mark) {
    Mark& held = marks_[col];
    // Whether a token is new cannot be predicted, so this has no branch.
    tokens_[count_].col = static_cast<int32_t>(col);
    count_ += held == 0;
    held = mark == kGeneratedOnce ? held + mark : held | mark;
  }

  std::vector<Mark> marks_ = std::vector<Mark>(kSpan);
  std::vector<Token> tokens_ = std::vector<Token>(kSpan + 1);
  int64_t count_ = 0;
};

// A product with the reciprocal would be faster, but would not give the GPU's bits.
template <class T>
void divide(Vector<T> logits, float divisor) {
  int64_t col = 0;
  for (; logits.stride == 1 && col + kLanes <= logits.size; col += kLanes) {
    store_floats(logits.data + col, load_floats(logits.data + col) / divisor);
  }
  for (; col < logits.size; ++col) logits.set(col, from_float<T>(to_float(logits[col]) / divisor));
}

template <class T>
void penalise_span(const PenaltyParams& params, int64_t row, int64_t first, MarkedTokens& marked) {
  Vector<T> logits = params.logits.as<T>()[row];
  logits.data += first * logits.stride;
  logits.size = lesser(logits.size - first, kSpan);
  params.for_each_list(row, [&](Vector<const int64_t> ids, Mark mark) {
    marked.mark(ids, mark, first, logits.size);
  });
  const RowPenalty penalty = params.penalty(row);
  marked.penalise(logits, penalty);
  if (penalty.temperature != 1) divide(logits, penalty.temperature);
  marked.write_back(logits);
}

}  // namespace

template <>
void run_simd<kIsa>(const PenaltyParams& params) {
  const int64_t spans = ceil_div(params.logits.cols, kSpan);
  const int64_t cost = lesser(params.logits.cols, kSpan) * 2 * size_of(params.logits.dtype) +
                       (params.pre_ids.ids.cols + params.prompt_ids.cols) * sizeof(int64_t);
  parallel_for(params.logits.rows * spans, cost, [&](int64_t item, int64_t end) {
    // Kept between calls, all marks zero: clearing it would cost as much as scaling a row.
    thread_local MarkedTokens marked;
    with_float_type(params.logits.dtype, [&]<class T>(T) {
      for (; item < end; ++item)
        penalise_span<T>(params, item / spans, item % spans * kSpan, marked);
    });
  });
}

}  // namespace fd
