// The recurrence takes three vector instructions for each vector of state and token. A tile of the
// state stays in the L1 cache for a chunk of tokens, so those instructions set a prefill's speed.
#include <algorithm>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/mamba/scan.h"

namespace fd {
namespace {

// A tile is a vector's worth of rows, since each gives one output. A chunk is a vector of steps.
constexpr int kTileRows = kLanes, kChunkTokens = kLanes;

// Advances a dense tile by one token, and returns each row's product with `c`. Decode waits on
// memory instead, so it prefetches the next tile.
template <bool kPrefetches>
FD_SHARED Floats advance_tile(float* tile, int64_t vectors, float decay, Floats inputs,
                              const Floats* b, const Floats* c) {
  // Enough sums at once to hide the adder's latency, and to share the loads of b and c.
  constexpr int kRows = 4;
  const int64_t pitch = vectors * kLanes, tile_bytes = kTileRows * pitch * sizeof(float);
  float input_of[kTileRows];
  store_floats(input_of, inputs);
  Floats products[kTileRows];
#pragma GCC unroll 4
  for (int first = 0; first < kTileRows; first += kRows) {
    // Parted as in RowSum, but one part after the other, since AVX2 has no registers for both.
    for (int part = 0; part < kSumVectors; ++part) {
      Floats sums[kRows] = {};
      for (int64_t i = part; i < vectors; i += kSumVectors) {
        const Floats b_part = b[i], c_part = c[i];
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          float* at = tile + (first + row) * pitch + i * kLanes;
          if constexpr (kPrefetches) prefetch(reinterpret_cast<uintptr_t>(at) + tile_bytes);
          const Floats next =
              multiply_add(load_floats(at), splat(decay), input_of[first + row] * b_part);
          store_floats(at, next);
          sums[row] = multiply_add(next, c_part, sums[row]);
        }
      }
      for (int row = 0; row < kRows; ++row) {
        Floats& product = products[first + row];
        product = part == 0 ? sums[row] : add_pairs(product, sums[row]);
      }
    }
  }
  return sum_each(products);
}

// Scans one head of one sequence at a time.
class Scanner {
 public:
  explicit Scanner(const ScanParams& params)
      : params_(params),
        vectors_(vectors_for(params.state_size())),
        padded_rows_(ceil_div(params.head_size(), kTileRows) * kTileRows),
        b_(scratch_vectors(kChunkTokens * vectors_)),
        c_(scratch_vectors(kChunkTokens * vectors_)),
        copy_(scratch_vectors(padded_rows_ * vectors_)) {}

  void scan(const Span& span, int64_t head) {
    if (!span.is_live()) {
      for (int64_t row = span.begin; row < span.end; ++row) zero_row(params_.out[row][head]);
      return;
    }
    const AnyMatrix state = params_.state[span.slot][head];
    // The copy is padded to whole tiles, and aligned, which a long sequence repays.
    const bool in_place = span.size() < kChunkTokens && state.rows == padded_rows_ &&
                          state.col_stride == 1 && state.row_stride == state.cols &&
                          state.cols % kLanes == 0;
    float* dense = in_place ? state.as<float>().data : reinterpret_cast<float*>(copy_.get());

    const int64_t kept_rows = span.past > 0 ? state.rows : 0;
    for (int64_t row = 0; row < kept_rows && !in_place; ++row) {
      read_row(state[row], &copy_[row * vectors_]);
    }
    std::fill(dense + kept_rows * pitch(), dense + padded_rows_ * pitch(), 0.0f);
    for (int64_t token = span.begin; token < span.end; token += kChunkTokens) {
      const int count = lesser<int64_t>(kChunkTokens, span.end - token);
      if (in_place) {
        scan_chunk<true>(dense, head, token, count);
      } else {
        scan_chunk<false>(dense, head, token, count);
      }
    }
    for (int64_t row = 0; row < state.rows && !in_place; ++row) {
      write_row(state[row], &copy_[row * vectors_]);
    }
  }

 private:
  int64_t pitch() const { return vectors_ * kLanes; }

  template <bool kPrefetches>
  void scan_chunk(float* state, int64_t head, int64_t first_token, int count) {
    const int64_t group = head / (params_.heads() / params_.groups());
    float dt[kChunkTokens] = {};
    AnyVector x[kChunkTokens], out[kChunkTokens];
    for (int i = 0; i < count; ++i) {
      const int64_t token = first_token + i;
      dt[i] = params_.dt[token].real(head);
      x[i] = params_.x[token][head];
      out[i] = params_.out[token][head];
      read_row(params_.b[token][group], &b_[i * vectors_]);
      read_row(params_.c[token][group], &c_[i * vectors_]);
    }
    const Floats steps = params_.clip(softplus_lanes(load_floats(dt) + params_.dt_bias.real(head)));
    const Floats decays = exp_lanes(steps * params_.a.real(head));
    const Floats skip = splat(params_.d.real(head));

    for (int64_t row = 0; row < padded_rows_; row += kTileRows) {
      for (int i = 0; i < count; ++i) {
        const Floats inputs = load_floats(x[i], row);
        const Floats y =
            advance_tile<kPrefetches>(state + row * pitch(), vectors_, decays[i], inputs * steps[i],
                                      &b_[i * vectors_], &c_[i * vectors_]);
        store_floats(out[i], row, multiply_add(skip, inputs, y));
      }
    }
  }

  const ScanParams& params_;
  const int64_t vectors_;  // in a row of the state
  const int64_t padded_rows_;
  const std::unique_ptr<Floats[]> b_, c_, copy_;
};

}  // namespace

template <>
void run_simd<kIsa>(const ScanParams& params) {
  const Sequences& sequences = params.sequences;
  const int64_t heads = params.heads();
  const int64_t bytes = params.head_size() * params.state_size() * sizeof(float) *
                        ceil_div(sequences.num_rows, sequences.num_spans());
  parallel_for(sequences.num_spans() * heads, bytes, [&](int64_t begin, int64_t end) {
    Scanner scanner(params);
    for (int64_t i = begin; i < end; ++i) scanner.scan(sequences.span(i / heads), i % heads);
  });
}

}  // namespace fd
