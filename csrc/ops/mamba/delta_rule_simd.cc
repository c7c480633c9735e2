// A token needs the state's product with its key before it can change the state. The pass that
// writes one token therefore sums that product for the next, so each token takes one pass of four
// vector instructions for each vector of state. A tile of columns stays in the L1 cache for a chunk
// of tokens. Sums run down the columns in order, so neither chunks nor lanes change a bit.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/mamba/delta_rule.h"

namespace fd {
namespace {

// Two vectors give four sums, which hide the adder's latency and fit AVX2's registers.
constexpr int kTileVectors = 2, kTileCols = kTileVectors * kLanes;
constexpr int kChunkTokens = 32;

using TileRow = std::array<Floats, kTileVectors>;

struct Tile {
  float* data;
  int64_t rows, pitch;

  FD_SHARED float* at(int64_t row, int vector) const {
    return data + row * pitch + vector * kLanes;
  }

  // What the state holds under this key.
  FD_SHARED TileRow recall(const float* key) const {
    TileRow sums{};
    for (int64_t row = 0; row < rows; ++row) {
      for (int i = 0; i < kTileVectors; ++i)
        sums[i] = multiply_add(load_floats(at(row, i)), splat(key[row]), sums[i]);
    }
    return sums;
  }

  // Decays the state and adds `change` under `key`. Returns what it then holds under the query and
  // under the next key. Decode waits on memory instead, so it fetches as much again from `ahead`.
  template <bool kPrefetches>
  FD_SHARED std::array<TileRow, 2> write(float decay, const float* key, const TileRow change,
                                         const float* query, const float* next_key,
                                         uintptr_t ahead) const {
    TileRow answer{}, recalled{};
#pragma GCC unroll 2
    for (int64_t row = 0; row < rows; ++row) {
      const Floats k = splat(key[row]), q = splat(query[row]), next = splat(next_key[row]);
      for (int i = 0; i < kTileVectors; ++i) {
        if (kPrefetches && i * sizeof(Floats) % 64 == 0)
          prefetch(ahead + row * sizeof(TileRow) + i * sizeof(Floats));
        const Floats value = multiply_add(k, change[i], load_floats(at(row, i)) * decay);
        store_floats(at(row, i), value);
        answer[i] = multiply_add(value, q, answer[i]);
        recalled[i] = multiply_add(value, next, recalled[i]);
      }
    }
    return {answer, recalled};
  }
};

void read_with_length(const AnyVector row, float length, Floats* to) {
  const int64_t vectors = vectors_for(row.size);
  read_row(row, to);
  const RowSum squares =
      RowSum::over(vectors, [&](int64_t i, Floats& sum) { sum = multiply_add(to[i], to[i], sum); });
  const float factor = length / std::sqrt(squares.total() + DeltaRuleParams::kEps);
  for (int64_t i = 0; i < vectors; ++i) to[i] *= factor;
}

// Walks one head of one sequence at a time.
class Walker {
 public:
  explicit Walker(const DeltaRuleParams& params)
      : params_(params),
        vectors_(vectors_for(params.key_size())),
        tiles_(ceil_div(params.value_size(), kTileCols)),
        queries_(scratch_vectors(kChunkTokens * vectors_)),
        keys_(scratch_vectors(kChunkTokens * vectors_)),
        copy_(scratch_vectors(tiles_ * params.key_size() * kTileVectors)) {}

  void walk(const Span& span, int64_t head) {
    if (!span.is_live()) {
      for (int64_t row = span.begin; row < span.end; ++row) zero_row(params_.out[row][head]);
      return;
    }
    const AnyMatrix state = params_.state[span.slot][head];
    // In the copy each tile is whole, aligned and dense, which a long sequence repays.
    const bool in_place = span.size() < kChunkTokens && span.past > 0 && state.col_stride == 1 &&
                          state.cols % kTileCols == 0;
    if (in_place) return walk_chunk<true>(state, head, span.begin, span.size());

    for_each_copied(state, [&](const AnyVector& row, int64_t col, float* copy) {
      store_floats(copy, span.past > 0 ? load_floats(row, col) : Floats{});
    });
    for (int64_t token = span.begin; token < span.end; token += kChunkTokens)
      walk_chunk<false>(state, head, token, lesser<int64_t>(kChunkTokens, span.end - token));
    for_each_copied(state, [](const AnyVector& row, int64_t col, float* copy) {
      store_floats(row, col, load_floats(copy));
    });
  }

 private:
  Tile copied(int64_t tile) const {
    const int64_t rows = params_.key_size();
    return {reinterpret_cast<float*>(&copy_[tile * rows * kTileVectors]), rows, kTileCols};
  }

  template <class Body>
  void for_each_copied(const AnyMatrix& state, Body body) const {
    for (int64_t row = 0; row < state.rows; ++row) {
      const AnyVector stored = state[row];
      for (int64_t i = 0; i < tiles_ * kTileVectors; ++i)
        body(stored, i * kLanes, copied(i / kTileVectors).at(row, i % kTileVectors));
    }
  }

  const float* key(int i) const { return reinterpret_cast<float*>(&keys_[i * vectors_]); }
  const float* query(int i) const { return reinterpret_cast<float*>(&queries_[i * vectors_]); }

  void stage(int64_t head, int64_t first_token, int count) {
    const int64_t key_head = head / (params_.heads() / params_.key_heads());
    for (int i = 0; i < count; ++i) {
      const int64_t token = first_token + i;
      decays_[i] = params_.dt[token].real(head);
      strengths_[i] = params_.beta[token].real(head);
      read_with_length(params_.q[token][key_head], params_.scale, &queries_[i * vectors_]);
      read_with_length(params_.k[token][key_head], 1, &keys_[i * vectors_]);
    }
    for (int i = 0; i < count; i += kLanes) {
      const Floats steps = softplus_lanes(load_floats(decays_ + i) + params_.dt_bias.real(head));
      store_floats(decays_ + i, exp_lanes(steps * params_.a.real(head)));
      store_floats(strengths_ + i, 1 / (1 + exp_lanes(-load_floats(strengths_ + i))));
    }
  }

  template <bool kInPlace>
  void walk_chunk(const AnyMatrix& state, int64_t head, int64_t first_token, int count) {
    stage(head, first_token, count);
    const uintptr_t next_head =
        reinterpret_cast<uintptr_t>(state.data) + params_.state.strides[1] * sizeof(float);
    for (int64_t index = 0; index < tiles_; ++index) {
      const int64_t col = index * kTileCols;
      const Tile tile = kInPlace ? Tile{state.as<float>().data + col, state.rows, state.row_stride}
                                 : copied(index);
      const uintptr_t ahead = next_head + index * tile.rows * sizeof(TileRow);
      TileRow recalled = tile.recall(key(0));
      for (int t = 0; t < count; ++t) {
        const AnyVector v = params_.v[first_token + t][head];
        const AnyVector out = params_.out[first_token + t][head];
        TileRow change;
        for (int i = 0; i < kTileVectors; ++i)
          change[i] = (load_floats(v, col + i * kLanes) - recalled[i] * decays_[t]) * strengths_[t];
        const auto [answer, next] = tile.write<kInPlace>(decays_[t], key(t), change, query(t),
                                                         key(lesser(t + 1, count - 1)), ahead);
        for (int i = 0; i < kTileVectors; ++i) store_floats(out, col + i * kLanes, answer[i]);
        recalled = next;
      }
    }
  }

  const DeltaRuleParams& params_;
  const int64_t vectors_;  // in a key
  const int64_t tiles_;
  const std::unique_ptr<Floats[]> queries_, keys_, copy_;
  float decays_[kChunkTokens] = {}, strengths_[kChunkTokens] = {};
};

}  // namespace

template <>
void run_simd<kIsa>(const DeltaRuleParams& params) {
  const Sequences& sequences = params.sequences;
  const int64_t heads = params.heads();
  const int64_t bytes = params.key_size() * params.value_size() * sizeof(float) *
                        ceil_div(sequences.num_rows, sequences.num_spans());
  parallel_for(sequences.num_spans() * heads, bytes, [&](int64_t begin, int64_t end) {
    Walker walker(params);
    for (int64_t i = begin; i < end; ++i) walker.walk(sequences.span(i / heads), i % heads);
  });
}

}  // namespace fd
