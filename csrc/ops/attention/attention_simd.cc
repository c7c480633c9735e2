// A running softmax over blocks of 64 keys. A block meets all the queries of a piece that share its
// head, in two small matrix products. Blocks start at fixed positions, and cpu/tile.h sums each
// query by itself, so decode, prefill and any cut of a prompt give the same bits.
#include <algorithm>
#include <vector>

#include "core/row_copy.h"
#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "cpu/tile.h"
#include "ops/attention/attention.h"

namespace fd {
namespace {

constexpr int kBlockKeys = 64, kBlockVectors = kBlockKeys / kLanes, kLineBytes = 64;
// Enough queries to hide the cost of transposing a block's keys.
constexpr int kQueriesInPiece = 96;
constexpr int kQueryStride = AttentionParams::kMostHeadSize + 16;

// The queries of one piece that share a key head.
struct Job {
  const Pieces::Piece& piece;
  int64_t kv_head;

  int64_t length() const { return piece.span.is_live() ? piece.span.position_of(piece.end) : 0; }

  // Where the block begins that holds the first key of any of its queries.
  int64_t start(const AttentionParams& params) const {
    if (!piece.span.is_live()) return 0;
    return params.first_key(piece.span.position_of(piece.begin)) / kBlockKeys * kBlockKeys;
  }
};

// Where a block's keys or values lie.
struct BlockRows {
  const char* rows[kBlockKeys];
  int count = 0;

  void find(const AttentionParams& params, const AnyArray<4>& cache, const Job& job,
            int64_t first) {
    count = lesser<int64_t>(kBlockKeys, job.length() - first);
    const int64_t step = cache.strides[2] * size_of(cache.dtype);
    for (int i = 0; i < count;) {
      const Place place = params.place_of(job.piece.span, first + i);
      const char* row = params.row_at(cache, place, job.kv_head).data;
      const int end = lesser<int64_t>(count, i + cache.sizes[2] - place.row);
      for (; i < end; ++i, row += step) rows[i] = row;
    }
  }
};

// Decode waits on memory, and by itself keeps too few loads in flight. So the next block is asked
// for a few rows at a time, all through the work on this one. With heads of 64, the transposition
// asks for half of its rows and each product for a quarter, whatever the vectors' width.
struct Lookahead {
  const char* const* next[2];
  int count = 0, done = 0, row_bytes = 0;

  FD_SHARED void fetch(int rows) {
    for (const int end = lesser(done + rows, 2 * count); done < end; ++done) {
      const auto row =
          reinterpret_cast<uintptr_t>(done < count ? next[0][done] : next[1][done - count]);
      for (int at = 0; at < row_bytes; at += kLineBytes) prefetch(row + at);
    }
  }
};

class Attender {
 public:
  Attender(const AttentionParams& params, int64_t piece_tokens)
      : params_(params),
        size_(params.head_size()),
        vectors_(vectors_for(size_)),
        heads_(params.heads_per_kv()),
        softmaxes_(lesser(piece_tokens, params.tokens()) * heads_),
        queries_(std::make_unique_for_overwrite<float[]>(softmaxes_.size() * kQueryStride)),
        sums_(scratch_vectors(softmaxes_.size() * vectors_)),
        keys_(scratch_vectors(vectors_ * kLanes * kBlockVectors)),
        copies_(scratch_vectors(kBlockKeys * vectors_)) {}

  void attend(const Job& job, const Job& next_job) {
    const Pieces::Piece& piece = job.piece;
    const auto for_each_query = [&](auto body) {
      for (int64_t token = piece.begin, i = 0; token < piece.end; ++token) {
        for (int64_t head = 0; head < heads_; ++head) body(i++, token, job.kv_head * heads_ + head);
      }
    };
    if (!piece.span.is_live()) {
      for_each_query(
          [&](int64_t, int64_t token, int64_t head) { zero_row(params_.out[token][head]); });
      return;
    }
    for_each_query([&](int64_t i, int64_t token, int64_t head) {
      const int64_t position = piece.span.position_of(token);
      softmaxes_[i] = {params_.first_key(position), position + 1};
      const AnyVector query = params_.q[token][head];
      for (int at = 0; at < size_; at += kLanes) {
        store_lanes(&queries_[i * kQueryStride + at], load_floats(query, at));
      }
      std::fill_n(&sums_[i * vectors_], vectors_, Floats{});
    });

    const RowTiles tiles((piece.end - piece.begin) * heads_);
    BlockRows keys[2], values[2];
    const int64_t start = job.start(params_);
    keys[0].find(params_, params_.key_cache, job, start);
    values[0].find(params_, params_.value_cache, job, start);
    for (int64_t first = start, now = 0; first < job.length(); first += kBlockKeys, now ^= 1) {
      const bool is_last = first + kBlockKeys >= job.length();
      const Job& upcoming = is_last ? next_job : job;
      const int64_t next = is_last ? next_job.start(params_) : first + kBlockKeys;
      keys[!now].find(params_, params_.key_cache, upcoming, next);
      values[!now].find(params_, params_.value_cache, upcoming, next);
      ahead_ = {{keys[!now].rows, values[!now].rows},
                keys[!now].count,
                0,
                size_ * size_of(params_.q.dtype)};

      transpose_keys(as_floats(keys[now], params_.key_cache));
      const BlockRows& floats = as_floats(values[now], params_.value_cache);
      tiles.for_each([&]<int kRows>(int row) { add_block<kRows>(row, first, floats); });
    }

    for_each_query([&](int64_t i, int64_t token, int64_t head) {
      Floats* const sum = &sums_[i * vectors_];
      const float total = softmaxes_[i].totals.total();
      for (int64_t part = 0; part < vectors_; ++part) sum[part] /= total;
      write_row(params_.out[token][head], sum);
    });
  }

 private:
  // One query's softmax so far. Weights are relative to `peak`, the greatest score yet.
  struct Softmax {
    int64_t begin, length;  // it sees the keys from the one up to the other
    float peak = kLowestScore;
    RowSum totals{};
  };

  using Weights = Floats[kBlockVectors];

  // The cache's own rows if they are whole vectors of float32, and otherwise padded copies.
  const BlockRows& as_floats(BlockRows& block, const AnyArray<4>& cache) {
    if (cache.dtype == DType::kFloat32 && cache.strides[3] == 1 && size_ % kLanes == 0)
      return block;
    for (int i = 0; i < block.count; ++i) {
      Floats* const copy = &copies_[i * vectors_];
      read_row({const_cast<char*>(block.rows[i]), cache.dtype, size_, cache.strides[3]}, copy);
      block.rows[i] = reinterpret_cast<const char*>(copy);
    }
    return block;
  }

  // Gives each key a lane. The last key fills what is left of its vector.
  void transpose_keys(const BlockRows& block) {
    Lookahead ahead = ahead_;
    for (int first = 0; first < block.count; first += kLanes) {
      const char* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) rows[i] = block.rows[lesser(first + i, block.count - 1)];
      for (int64_t part = 0; part < vectors_; ++part) {
        Floats square[kLanes];
        FD_UNROLL
        for (int i = 0; i < kLanes; ++i)
          square[i] = load_lanes<Floats>(rows[i] + part * sizeof(Floats));
        transpose(square);
        Floats* const to = &keys_[part * kLanes * kBlockVectors + first / kLanes];
        FD_UNROLL
        for (int i = 0; i < kLanes; ++i) to[i * kBlockVectors] = square[i];
        ahead.fetch(ceil_div(kLanes * kLanes, kBlockKeys));
      }
    }
    for (int i = 0; block.count < kBlockKeys && i < size_; ++i) {
      std::fill(&keys_[i * kBlockVectors + vectors_for(block.count)],
                &keys_[(i + 1) * kBlockVectors], Floats{});
    }
    ahead_ = ahead;
  }

  template <int kRows>
  [[gnu::noinline]] void add_block(int first_row, int64_t first_key, const BlockRows& values) {
    int visible[kRows];
    for (int row = 0; row < kRows; ++row) {
      visible[row] = clamped(softmaxes_[first_row + row].length - first_key, kBlockKeys);
    }
    if (visible[kRows - 1] == 0) return;
    Weights weights[kRows];
    constexpr int kVectors = tile_vectors(kRows, lesser(kBlockVectors, 4));
    for (int first = 0; first * kLanes < visible[kRows - 1]; first += kVectors) {
      Floats tile[kRows][kVectors] = {};
      accumulate<kQueryStride>(
          tile, &queries_[first_row * kQueryStride], 0, size_, [&](int64_t i, auto& vectors) {
            for_each_place<1, kVectors>(
                [&](int, int j) { vectors[j] = keys_[i * kBlockVectors + first + j]; });
          });
      for_each_place<kRows, kVectors>(
          [&](int row, int i) { weights[row][first + i] = tile[row][i] * params_.scale; });
      ahead_.fetch(kVectors * kLanes / 2);
    }
    if (params_.softcap > 0) cap(weights, visible);
    const bool is_at_edge = softmaxes_[first_row + kRows - 1].begin > first_key;
    int hidden[kRows] = {};
    for (int row = 0; is_at_edge && row < kRows; ++row) {
      hidden[row] = clamped(softmaxes_[first_row + row].begin - first_key, visible[row]);
      std::fill_n(reinterpret_cast<float*>(weights[row]), hidden[row], -kInfinity);
    }
    float keep[kRows];
    weigh(&softmaxes_[first_row], weights, visible, keep);

    // A hidden key's value may be anything, NaN too, so a row stops at its own last key.
    Floats* const sums = &sums_[first_row * vectors_];
    for (int row = 0; is_at_edge && row < kRows; ++row) {
      mix_row(sums + row * vectors_, weights + row, keep[row], values, hidden[row], visible[row]);
    }
    if (is_at_edge) return;
    mix<kRows, tile_vectors(kRows, 8)>(sums, weights, keep, values, 0, visible[0]);
    for (int row = 1; row < kRows; ++row) {
      if (visible[row] == visible[0]) continue;
      mix_row(sums + row * vectors_, weights + row, 1, values, visible[0], visible[row]);
    }
  }

  template <int kRows>
  FD_SHARED void cap(Weights (&scores)[kRows], const int* visible) const {
    for (int row = 0; row < kRows; ++row) {
      for (int i = 0; i * kLanes < visible[row]; ++i)
        scores[row][i] = soft_cap_lanes(scores[row][i], params_.softcap);
    }
  }

  [[gnu::noinline]] void mix_row(Floats* sums, const Weights* weights, float keep,
                                 const BlockRows& values, int begin, int end) {
    mix<1, 8>(sums, weights, &keep, values, begin, end);
  }

  // Turns scores into weights, and says what part of each row's earlier sums to keep.
  template <int kRows>
  FD_SHARED static void weigh(Softmax* softmaxes, Weights (&scores)[kRows], const int* visible,
                              float* keep) {
    static_assert(kRows <= kLanes);
    float drops[kLanes] = {};
    for (int row = 0; row < kRows; ++row) {
      Floats peaks = splat(softmaxes[row].peak);
      for (int key = 0; key < visible[row]; key += kLanes) {
        Floats& some = scores[row][key / kLanes];
        if (key + kLanes > visible[row])
          some = lane_index() < visible[row] - key ? some : -kInfinity;
        peaks = max_lanes(some, peaks);
      }
      const float peak = max_of(peaks);
      drops[row] = std::exchange(softmaxes[row].peak, peak) - peak;
    }
    const Floats kept = exp_lanes(load_floats(drops));
    for (int row = 0; row < kRows; ++row) {
      const float peak = softmaxes[row].peak;
      const RowSum added = RowSum::over(vectors_for(visible[row]), [&](int64_t i, Floats& sum) {
        sum += scores[row][i] = exp_lanes(scores[row][i] - peak);
      });
      keep[row] = kept[row];
      for (int i = 0; i < kSumVectors; ++i) {
        Floats& total = softmaxes[row].totals.parts[i];
        total = total * keep[row] + added.parts[i];
      }
    }
  }

  // sums = sums * keep + weights @ values, for keys [begin, end), kVectors at a time while they
  // last.
  template <int kRows, int kVectors>
  FD_SHARED void mix(Floats* sums, const Weights* weights, const float* keep,
                     const BlockRows& values, int begin, int end, int64_t first = 0) {
    for (; first + kVectors <= vectors_; first += kVectors) {
      Floats tile[kRows][kVectors];
      for_each_place<kRows, kVectors>(
          [&](int row, int i) { tile[row][i] = sums[row * vectors_ + first + i] * keep[row]; });
      accumulate<kBlockKeys>(tile, reinterpret_cast<const float*>(weights), begin, end,
                             [&](int64_t key, auto& vectors) {
                               const char* const row = values.rows[key] + first * sizeof(Floats);
                               for_each_place<1, kVectors>([&](int, int i) {
                                 vectors[i] = load_lanes<Floats>(row + i * sizeof(Floats));
                               });
                             });
      for_each_place<kRows, kVectors>(
          [&](int row, int i) { sums[row * vectors_ + first + i] = tile[row][i]; });
      ahead_.fetch(kVectors * kLanes / 2);
    }
    if constexpr (kVectors > 1)
      mix<kRows, kVectors / 2>(sums, weights, keep, values, begin, end, first);
  }

  const AttentionParams& params_;
  const int size_;         // of a head
  const int64_t vectors_;  // in a head
  const int64_t heads_;    // that share a key head
  std::vector<Softmax> softmaxes_;
  const std::unique_ptr<float[]> queries_;
  const std::unique_ptr<Floats[]> sums_, keys_, copies_;
  Lookahead ahead_;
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
int64_t count_pairs(const Sequences& sequences, int64_t window) {
  int64_t pairs = 0;
  for (int64_t i = 0; i < sequences.num_spans(); ++i) {
    const Span span = sequences.span(i);
    pairs += span.size() * lesser(span.past + (span.size() + 1) / 2, window);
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
      if (!span.is_live()) continue;
      const Place place = params.place_of(span, span.position_of(token));
      for (int64_t head = 0; head < kv_heads; ++head) {
        copy_row(params.k[token][head], params.row_at(params.key_cache, place, head));
        copy_row(params.v[token][head], params.row_at(params.value_cache, place, head));
      }
    }
  });

  // Leaving out the empty pieces lets threads share even a single token's heads evenly.
  const int64_t piece_tokens = ceil_div<int64_t>(kQueriesInPiece, params.heads_per_kv());
  const Pieces all_pieces{params.sequences, piece_tokens};
  std::vector<Pieces::Piece> pieces;
  for (int64_t i = 0; i < all_pieces.size(); ++i) {
    if (const auto piece = all_pieces[i]; !piece.is_empty()) pieces.push_back(piece);
  }
  const int64_t count = pieces.size();
  const int64_t bytes =
      count_pairs(params.sequences, params.window) / count * params.heads_per_kv() * pair_bytes;
  parallel_for(kv_heads * count, bytes, [&](int64_t begin, int64_t end) {
    Attender attender(params, piece_tokens);
    const auto job = [&](int64_t i) { return Job{pieces[i % count], i / count}; };
    for (int64_t i = begin; i < end; ++i) attender.attend(job(i), job(lesser(i + 1, end - 1)));
  });
}

}  // namespace fd
