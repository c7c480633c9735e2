// A running softmax over blocks of the cache. Each block is read once for all the queries of a
// piece that share its head. Blocks start at fixed positions, so chunking changes no result.
#include <algorithm>
#include <utility>
#include <vector>

#include "core/row_copy.h"
#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/attention/attention.h"

namespace fd {
namespace {

constexpr int kBlockKeys = 64, kPieceTokens = 16, kLineBytes = 64;
// With more, the arithmetic on a block hides its loading, and prefetches only get in the way.
constexpr int kMostTokensBoundByMemory = 3;

// Rows of float32 that can be read in whole vectors, and in whole runs of kLanes rows.
//
// Decode waits on memory, and by itself keeps too few loads in flight. So each read can also ask
// for a little of the block that comes next, at a pace that spreads it over this one's reads.
template <bool kPrefetches>
struct Block {
  const float* data;
  int64_t stride;
  uintptr_t ahead = 0, pace = 0;

  FD_SHARED Floats read(int64_t row, int64_t vector) {
    if constexpr (kPrefetches) prefetch(ahead += pace);
    return load_floats(data + row * stride + vector * kLanes);
  }

  // Rows that are not end to end are left to the hardware.
  void plan_prefetch(const AnyMatrix& cache, int64_t first, int64_t count, int64_t reads) {
    if (cache.row_stride != cache.cols) return;
    pace = lesser<int64_t>(kLineBytes, ceil_div(count * cache.cols * size_of(cache.dtype), reads));
    ahead = reinterpret_cast<uintptr_t>(cache[first].data) - pace;
  }
};

// The query's products with kLanes keys from `first` on.
FD_SHARED Floats dot_keys(const Floats* query, int64_t vectors, auto& keys, int first) {
  constexpr int kRows = 4;
  Floats products[kLanes];
#pragma GCC unroll 4
  for (int key = 0; key < kLanes; key += kRows) {
    Floats sums[kRows] = {};
    for (int64_t i = 0; i < vectors; ++i) {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        sums[row] = multiply_add(query[i], keys.read(first + key + row, i), sums[row]);
      }
    }
    std::copy_n(sums, kRows, products + key);
  }
  return sum_each(products);
}

// sum = sum * keep + weights @ values, for vectors from `first` on, kWidth at a time while they
// last.
template <int kWidth>
FD_SHARED void mix_values(Floats* sum, int64_t first, int64_t vectors, float keep,
                          const float* weights, int count, auto& values) {
  for (; first + kWidth <= vectors; first += kWidth) {
    Floats held[kWidth];
    for (int i = 0; i < kWidth; ++i) held[i] = sum[first + i] * keep;
    for (int key = 0; key < count; ++key) {
#pragma GCC unroll 8
      for (int i = 0; i < kWidth; ++i) {
        held[i] = multiply_add(splat(weights[key]), values.read(key, first + i), held[i]);
      }
    }
    std::copy_n(held, kWidth, sum + first);
  }
  if constexpr (kWidth > 1)
    mix_values<kWidth / 2>(sum, first, vectors, keep, weights, count, values);
}

// One query's softmax so far. Weights are relative to `peak`, the greatest score yet.
struct Softmax {
  Floats *query, *sum;
  float peak, total;

  // Takes in a block's first `count` keys. What follows them may be anything, NaN too.
  FD_SHARED void add(auto& keys, auto& values, int count, int64_t vectors, float scale) {
    Floats scores[kBlockKeys / kLanes], peaks = splat(peak);
    for (int key = 0; key < count; key += kLanes) {
      const Floats products = dot_keys(query, vectors, keys, key) * scale;
      scores[key / kLanes] = lane_index() < count - key ? products : -kInfinity;
      peaks = max_lanes(scores[key / kLanes], peaks);
    }
    const float old_peak = std::exchange(peak, max_of(peaks));
    const float keep = exp_lanes(splat(old_peak - peak))[0];

    float weights[kBlockKeys];
    Floats totals{};
    for (int key = 0; key < count; key += kLanes) {
      const Floats weight = exp_lanes(scores[key / kLanes] - peak);
      store_floats(weights + key, weight);
      totals += weight;
    }
    total = total * keep + sum_of(totals);
    mix_values<8>(sum, 0, vectors, keep, weights, count, values);
  }
};

// The queries of one piece that share a key head.
struct Job {
  const Pieces::Piece& piece;
  int64_t kv_head;

  int64_t tokens() const { return piece.end - piece.begin; }
  int64_t length() const { return piece.span.position_of(piece.end); }
  AnyMatrix rows_in(const AnyArray<4>& cache) const { return cache[piece.span.slot][kv_head]; }
};

class Attender {
 public:
  explicit Attender(const AttentionParams& params)
      : params_(params),
        vectors_(vectors_for(params.head_size())),
        heads_(params.heads_per_kv()),
        softmaxes_(lesser<int64_t>(kPieceTokens, params.tokens()) * heads_),
        queries_(scratch_vectors(softmaxes_.size() * vectors_)),
        sums_(scratch_vectors(softmaxes_.size() * vectors_)),
        keys_(scratch_vectors(kBlockKeys * vectors_)),
        values_(scratch_vectors(kBlockKeys * vectors_)) {}

  template <bool kPrefetches>
  void attend(const Job& job, const Job& next_job) {
    const Pieces::Piece& piece = job.piece;
    const auto for_each_query = [&](auto body) {
      for (int64_t token = piece.begin, i = 0; token < piece.end; ++token) {
        for (int64_t head = 0; head < heads_; ++head) body(i++, token, job.kv_head * heads_ + head);
      }
    };
    const Span& span = piece.span;
    if (!span.is_live()) {
      for_each_query(
          [&](int64_t, int64_t token, int64_t head) { zero_row(params_.out[token][head]); });
      return;
    }

    for_each_query([&](int64_t i, int64_t token, int64_t head) {
      softmaxes_[i] = {&queries_[i * vectors_], &sums_[i * vectors_], kLowestScore, 0};
      read_row(params_.q[token][head], softmaxes_[i].query);
      std::fill_n(softmaxes_[i].sum, vectors_, Floats{});
    });
    for (int64_t first = 0; first < job.length(); first += kBlockKeys) {
      const int64_t count = lesser<int64_t>(kBlockKeys, job.length() - first);
      auto keys = block_of<kPrefetches>(job.rows_in(params_.key_cache), first, count, keys_.get());
      auto values =
          block_of<kPrefetches>(job.rows_in(params_.value_cache), first, count, values_.get());

      const bool is_last = first + count == job.length();
      const Job& upcoming = is_last ? next_job : job;
      if (kPrefetches && upcoming.piece.span.is_live()) {
        const int64_t from = is_last ? 0 : first + count;
        const int64_t rows = lesser<int64_t>(kBlockKeys, upcoming.length() - from);
        const int64_t reads = job.tokens() * heads_ * count * vectors_;
        keys.plan_prefetch(upcoming.rows_in(params_.key_cache), from, rows, reads);
        values.plan_prefetch(upcoming.rows_in(params_.value_cache), from, rows, reads);
      }
      for_each_query([&](int64_t i, int64_t token, int64_t) {
        const int64_t visible = lesser(count, span.position_of(token) + 1 - first);
        if (visible > 0) softmaxes_[i].add(keys, values, visible, vectors_, params_.scale);
      });
    }
    for_each_query([&](int64_t i, int64_t token, int64_t head) {
      const Softmax& softmax = softmaxes_[i];
      for (int64_t part = 0; part < vectors_; ++part) softmax.sum[part] /= softmax.total;
      write_row(params_.out[token][head], softmax.sum);
    });
  }

 private:
  // The cache's own rows where they will do, and otherwise a padded copy.
  template <bool kPrefetches>
  Block<kPrefetches> block_of(const AnyMatrix& cache, int64_t first, int64_t count,
                              Floats* copy) const {
    const int64_t padded = vectors_for(count) * kLanes;
    if (cache.dtype == DType::kFloat32 && cache.col_stride == 1 && cache.cols % kLanes == 0 &&
        first + padded <= cache.rows) {
      return {cache.as<float>()[first].data, cache.row_stride};
    }
    for (int64_t row = 0; row < count; ++row) read_row(cache[first + row], copy + row * vectors_);
    std::fill(copy + count * vectors_, copy + padded * vectors_, Floats{});
    return {reinterpret_cast<const float*>(copy), vectors_ * kLanes};
  }

  const AttentionParams& params_;
  const int64_t vectors_;  // in a head
  const int64_t heads_;    // that share a key head
  std::vector<Softmax> softmaxes_;
  const std::unique_ptr<Floats[]> queries_, sums_, keys_, values_;
};

void copy_row(const AnyVector& from, const AnyVector& to) {
  const RowCopy copy{from, to};
  if (copy.is_dense()) {
    memcpy(to.data, from.data, to.size * size_of(to.dtype));
  } else {
    for (int64_t i = 0; i < to.size; ++i) copy.copy_element(i);
  }
}

// The keys that the queries of one head see, all told.
int64_t count_pairs(const Sequences& sequences) {
  int64_t pairs = 0;
  for (int64_t i = 0; i < sequences.num_spans(); ++i) {
    const Span span = sequences.span(i);
    pairs += span.size() * (span.past + (span.size() + 1) / 2);
  }
  return pairs;
}

}  // namespace

template <>
void run_simd<kIsa>(const AttentionParams& params) {
  const int64_t kv_heads = params.kv_heads();
  const int64_t pair_bytes = 2 * params.head_size() * sizeof(float);
  parallel_for(params.tokens(), 2 * kv_heads * pair_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const Span span = params.sequences.span_of(token);
      for (int64_t head = 0; head < kv_heads && span.is_live(); ++head) {
        const int64_t position = span.position_of(token);
        copy_row(params.k[token][head], params.key_cache[span.slot][head][position]);
        copy_row(params.v[token][head], params.value_cache[span.slot][head][position]);
      }
    }
  });

  // Leaving out the empty pieces lets threads share even a single token's heads evenly.
  const Pieces all_pieces{params.sequences, kPieceTokens};
  std::vector<Pieces::Piece> pieces;
  for (int64_t i = 0; i < all_pieces.size(); ++i) {
    if (const auto piece = all_pieces[i]; !piece.is_empty()) pieces.push_back(piece);
  }
  const int64_t count = pieces.size();
  const int64_t bytes = count_pairs(params.sequences) / count * params.heads_per_kv() * pair_bytes;
  parallel_for(kv_heads * count, bytes, [&](int64_t begin, int64_t end) {
    Attender attender(params);
    const auto job = [&](int64_t i) { return Job{pieces[i % count], i / count}; };
    for (int64_t i = begin; i < end; ++i) {
      const Job current = job(i), next = job(lesser(i + 1, end - 1));
      if (current.tokens() <= kMostTokensBoundByMemory) {
        attender.attend<true>(current, next);
      } else {
        attender.attend<false>(current, next);
      }
    }
  });
}

}  // namespace fd
