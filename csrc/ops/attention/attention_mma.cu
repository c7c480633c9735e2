// Attention on the tensor cores: one kernel for prefill, decode and drafts.
//
// A block's rows are the pairs of some neighbouring tokens and the query heads that share a head of
// keys, which it reads once. A warp has 16 rows. Tiles of keys start at fixed positions, and a
// hidden key adds exact zeros, so a row's bits do not depend on the rows beside it.
#include "ops/attention/key_tiles.cuh"

namespace fd {
namespace {

constexpr int kWarpRows = 16;
constexpr int64_t kMostKeys = 1 << 30;

template <class T>
__device__ __forceinline__ float half_of(uint32_t pair, int half) {
  return to_float(T{static_cast<uint16_t>(pair >> 16 * half)});
}

// One warp's rows. A lane has two of them, and two of every eight columns.
template <class T, int kHeadSize>
class WarpAttender {
 public:
  // Registers hold 128 columns of sums at most, so two warps share the rows of a wider head.
  static constexpr int kWarpsPerRow = kHeadSize > 128 ? 2 : 1, kCols = kHeadSize / kWarpsPerRow;
  static constexpr int kBlockRows = kWarps / kWarpsPerRow * kWarpRows;
  using Stage = KeysAndValues<T, kHeadSize>;
  using Queries = Tile<T, kHeadSize>[kBlockRows / kTileKeys];
  using Row = Softmax<kCols / 4>;

  __device__ __forceinline__ static int first_row() {
    return warp_idx() / kWarpsPerRow * kWarpRows;
  }
  __device__ __forceinline__ static int first_col() { return warp_idx() % kWarpsPerRow * kCols; }
  __device__ __forceinline__ static int row_of(int half) {
    return first_row() + lane_idx() / 4 + 8 * half;
  }
  // The column of a row's sums[i].
  __device__ __forceinline__ static int col_of(int i) {
    return first_col() + i / 2 * 8 + lane_idx() % 4 * 2 + i % 2;
  }

  __device__ __forceinline__ WarpAttender(const TiledAttention& params, int first_position,
                                          const Queries& queries)
      : params_(params),
        positions_{first_position + row_of(0) / params.block_heads,
                   first_position + row_of(1) / params.block_heads},
        queries_(queries) {
#pragma unroll
    for (int i = 0; i < kHeldQueries; ++i) held_queries_[i] = load_queries(i);
  }

  __device__ __forceinline__ void attend(const Stage& stage, int tile) {
    Sums scores[kTileKeys / 8] = {};
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      const Fragment queries = i < kHeldQueries ? held_queries_[i % kHeldQueries] : load_queries(i);
#pragma unroll
      for (int j = 0; j < kTileKeys / 16; ++j) {
        const auto [keys] = stage.keys.template square<false>(16 * j, 16 * i);
        scores[2 * j] = mma<T>(queries, keys[0], keys[2], scores[2 * j]);
        scores[2 * j + 1] = mma<T>(queries, keys[1], keys[3], scores[2 * j + 1]);
      }
    }
    scale_and_cap(scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) turn_into_weights(scores, half, tile);
#pragma unroll
    for (int j = 0; j < kTileKeys / 16; ++j) {
      add_values(stage, 16 * j, scores[2 * j], scores[2 * j + 1]);
    }
  }

  // Makes a NaN of each sum that sees an infinity or a NaN in these values, and changes no other.
  __device__ __forceinline__ void take_non_finite(const Stage& stage, int tile) {
#pragma unroll 1
    for (int key = 0; key < kTileKeys; ++key) {
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
        float& sum = rows_[i % 2].sums[i / 2];
        const float value = to_float(stage.values.rows[key][col_of(i / 2)]);
        if (sees(i % 2, tile + key)) sum = fmaf(value, 0, sum);
      }
    }
  }

  // Gives what a row has gathered, and starts it afresh.
  __device__ __forceinline__ Row end_share(int half) {
    Row row = rows_[half];
    rows_[half] = {};
    row.total = warp_reduce(row.total, Sum{}, 4);
    // An infinity becomes the NaN that take_non_finite would have made of it.
#pragma unroll
    for (float& sum : row.sums) sum = fmaf(sum, 0, sum);
    return row;
  }

 private:
  // Squares of 16 columns that stay in registers. The rest of a wide head is read for each tile.
  static constexpr int kHeldQueries = (kHeadSize > 96 ? 64 : kHeadSize) / 16;

  __device__ __forceinline__ Fragment load_queries(int square) const {
    return queries_[first_row() / kTileKeys].template square<false>(first_row() % kTileKeys,
                                                                    16 * square);
  }

  __device__ __forceinline__ bool sees(int half, int key) const {
    return static_cast<unsigned>(positions_[half] - key) < unsigned(params_.seen_keys);
  }

  __device__ __forceinline__ void scale_and_cap(Sums (&scores)[kTileKeys / 8]) const {
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) scores[i / 4].values[i % 4] *= params_.scale;
    if (params_.softcap <= 0) return;
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      float& score = scores[i / 4].values[i % 4];
      score = soft_cap(score, params_.softcap);
    }
  }

  __device__ __forceinline__ void turn_into_weights(Sums (&scores)[kTileKeys / 8], int half,
                                                    int tile) {
    float highest = kLowestScore;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) {
      float& score = scores[i / 2].values[2 * half + i % 2];
      const int key = tile + i / 2 * 8 + lane_idx() % 4 * 2 + i % 2;
      score = sees(half, key) ? score : -kInfinity;
      highest = fmaxf(highest, score);
    }
    Row& row = rows_[half];
    row.raise(warp_reduce(highest, Max{}, 4));
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) {
      float& score = scores[i / 2].values[2 * half + i % 2];
      score = fast_exp(score - row.peak);
      row.total += score;
    }
  }

  // Two tiles of weights side by side have the layout of a left operand. Rounded to T they would
  // err by more than the result's own rounding, so what that leaves goes in a second product.
  __device__ __forceinline__ void add_values(const Stage& stage, int first_key, const Sums& left,
                                             const Sums& right) {
    Fragment rounded, rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = (i < 2 ? left : right).values + i % 2 * 2;
      const uint32_t word = rounded.words[i] = pack_pair<T>(pair[0], pair[1]);
      rest.words[i] = pack_pair<T>(pair[0] - half_of<T>(word, 0), pair[1] - half_of<T>(word, 1));
    }
#pragma unroll
    for (int i = 0; i < kCols / 16; ++i) {
      const auto [values] = stage.values.template square<true>(first_key, first_col() + 16 * i);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        float *top = rows_[0].sums + 4 * i + 2 * j, *bottom = rows_[1].sums + 4 * i + 2 * j;
        Sums sums{top[0], top[1], bottom[0], bottom[1]};
        sums = mma<T>(rounded, values[2 * j], values[2 * j + 1], sums);
        sums = mma<T>(rest, values[2 * j], values[2 * j + 1], sums);
        top[0] = sums.values[0], top[1] = sums.values[1];
        bottom[0] = sums.values[2], bottom[1] = sums.values[3];
      }
    }
  }

  const TiledAttention& params_;
  const int positions_[2];
  const Queries& queries_;
  Fragment held_queries_[kHeldQueries];
  Row rows_[2];  // a lane's total is that of its own keys
};

// The part of a call that is one block's.
struct Work {
  Span span;
  int64_t first_token;
  int tokens, split, kv_head, first_head, heads;

  __device__ __forceinline__ explicit Work(const TiledAttention& params) {
    const unsigned kv_heads = params.kv_heads(), per_kv = unsigned(params.query_heads()) / kv_heads;
    const unsigned item = blockIdx.x / params.splits, group = item % params.groups;
    split = blockIdx.x % params.splits;
    kv_head = item / params.groups % kv_heads;
    first_head = kv_head * per_kv + group * params.block_heads;
    heads = lesser<int>(per_kv - group * params.block_heads, params.block_heads);

    // A prompt's last pieces have the most keys, so they start first.
    const Pieces pieces{params.sequences, params.block_tokens};
    const int64_t index = item / params.groups / kv_heads, spans = params.sequences.num_spans();
    const Pieces::Piece piece = pieces[index < spans ? index : pieces.size() - 1 - (index - spans)];
    span = piece.span;
    first_token = piece.begin;
    tokens = piece.is_empty() ? 0 : static_cast<int>(piece.end - piece.begin);
  }

  struct Query {
    int64_t token;
    int head;
    bool exists;  // if not, it has the place of one that does
  };

  __device__ __forceinline__ Query query(const TiledAttention& params, int row) const {
    const int token = row / params.block_heads, head = row % params.block_heads;
    if (token >= tokens || head >= heads) return {first_token, first_head, false};
    return {first_token + token, first_head + head, true};
  }
};

template <class T, int kHeadSize>
__device__ __forceinline__ void append(const TiledAttention& params, const Work& work) {
  constexpr int kChunks = kHeadSize / kChunk;
#pragma unroll 1
  for (int i = threadIdx.x; i < work.tokens * kChunks; i += kThreads) {
    const int64_t token = work.first_token + i / kChunks;
    const int col = i % kChunks * kChunk;
    const Place place = params.place_of(work.span, work.span.position_of(token));
    const auto copy = [&](const AnyArray<3>& given, const AnyArray<4>& cache) {
      const Vector<T> from = head_row<T>(given, token, work.kv_head);
      const Vector<T> to = head_row<T>(cache, place.page, work.kv_head, place.row);
      if (params.is_whole) {
        store(reinterpret_cast<uint4*>(to.data + col),
              load(reinterpret_cast<const uint4*>(from.data + col)));
      } else {
#pragma unroll 1
        for (int j = col; j < col + kChunk; ++j) to.set(j, from[j]);
      }
    };
    copy(params.k, params.key_cache);
    copy(params.v, params.value_cache);
  }
  const int64_t last_token = work.first_token + work.tokens - 1;
  if (work.kv_head == 0) params.check_pages(work.span, last_token, threadIdx.x, kThreads);
}

template <class Warp>
__device__ __forceinline__ void write_partial(const TiledAttention& params, Work::Query query,
                                              int share, const typename Warp::Row& row) {
  struct alignas(8) Pair {
    float first, second;
  };
  if (!query.exists) return;
  Pair* const partial = reinterpret_cast<Pair*>(params.partial(query.token, query.head, share));
  if (Warp::col_of(0) == 0) store(partial, {row.peak, row.total});
#pragma unroll
  for (int i = 0; i < Warp::kCols / 4; i += 2) {
    store(partial + 1 + Warp::col_of(0) / 2 + 2 * i, {row.sums[i], row.sums[i + 1]});
  }
}

template <class T, class Warp>
__device__ __forceinline__ void write_output(const TiledAttention& params, Work::Query query,
                                             bool is_live, const typename Warp::Row& row) {
  if (!query.exists) return;
  T* const out = head_row<T>(params.out, query.token, query.head).data;
  const float total = is_live ? row.total : 1;
#pragma unroll
  for (int i = 0; i < Warp::kCols / 4; i += 2) {
    store(reinterpret_cast<uint32_t*>(out + Warp::col_of(i)),
          pack_pair<T>(row.sums[i] / total, row.sums[i + 1] / total));
  }
}

template <class T, int kHeadSize>
struct BlockMemory {
  static constexpr int kTilesAhead = kHeadSize > 128 ? 1 : 2;  // on their way while one is used

  typename WarpAttender<T, kHeadSize>::Queries queries;
  KeysAndValues<T, kHeadSize> stages[kTilesAhead + 1];
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 2)
    attention_mma_kernel(FD_PARAMS TiledAttention params) {
  using Warp = WarpAttender<T, kHeadSize>;
  constexpr int kAhead = BlockMemory<T, kHeadSize>::kTilesAhead;
  const Work work(params);
  if (work.tokens == 0) return;
  const bool is_live = work.span.is_live(), is_split = params.splits > 1;
  const int first_position = is_live ? work.span.position_of(work.first_token) : 0;
  const TileWalk walk{static_cast<int>(params.first_key(first_position)),
                      is_live ? first_position + work.tokens : 0, static_cast<int>(params.splits)};
  int tile = walk.start_of(work.split), coming = tile;
  if (is_split && tile == walk.kEnd) return;

  auto& memory = *reinterpret_cast<BlockMemory<T, kHeadSize>*>(dynamic_shared());
  auto& stages = memory.stages;
  const auto fetch = [&](int stage) {
    if (coming != walk.kEnd) stages[stage].fill(params, work.span, work.kv_head, coming, walk);
    commit_copies();
    coming = walk.after(coming);
  };
#pragma unroll 1
  for (int first = 0; first < Warp::kBlockRows; first += kTileKeys) {
    auto& room = memory.queries[first / kTileKeys];
    const Work::Query query = work.query(params, first + room.own_row());
    room.fill(head_row<T>(params.q, query.token, query.head), query.exists, params.is_whole);
  }
#pragma unroll 1
  for (int stage = 0; stage < kAhead; ++stage) fetch(stage);
  if (is_live && work.split == 0 && work.first_head % params.heads_per_kv() == 0) {
    append<T, kHeadSize>(params, work);
  }
  wait_for_copies<kAhead - 1>();
  __syncthreads();
  Warp warp(params, first_position, memory.queries);
  const bool has_rows = Warp::first_row() < work.tokens * params.block_heads;

  typename Warp::Row results[2];
#pragma unroll 1
  for (int stage = 0; tile != walk.kEnd; stage = stage == kAhead ? 0 : stage + 1) {
    wait_for_copies<kAhead - 1>();
    __syncthreads();  // this tile has come, and the last has been read
    fetch(stage == 0 ? kAhead : stage - 1);
    // A NaN that only some rows see would survive its weight of 0, and reach the others.
    const bool is_partly_seen = work.tokens > 1 && (tile + kTileKeys > first_position + 1 ||
                                                    tile + params.seen_keys < walk.length);
    if (is_partly_seen && __syncthreads_or(stages[stage].values.has_non_finite())) {
      warp.take_non_finite(stages[stage], tile);
      __syncthreads();
      stages[stage].values.clear_non_finite();
      __syncthreads();
    }
    if (has_rows) warp.attend(stages[stage], tile);

    const int share = walk.share_of(tile);
    tile = walk.after(tile);
    if (!has_rows || (tile != walk.kEnd && walk.share_of(tile) == share)) continue;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const typename Warp::Row row = warp.end_share(half);
      if (is_split) {
        write_partial<Warp>(params, work.query(params, Warp::row_of(half)), share, row);
      } else {
        results[half].merge(row);
      }
    }
  }
  if (is_split) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    write_output<T, Warp>(params, work.query(params, Warp::row_of(half)), is_live, results[half]);
  }
}

struct Kernel {
  void (*function)(TiledAttention) = nullptr;
  int rows, shared_bytes;
};

template <class T, int kHeadSize>
constexpr Kernel kKernel{attention_mma_kernel<T, kHeadSize>, WarpAttender<T, kHeadSize>::kBlockRows,
                         sizeof(BlockMemory<T, kHeadSize>)};

template <class T>
Kernel choose_kernel(int head_size) {
  if (head_size == 64) return kKernel<T, 64>;
  if (head_size == 96) return kKernel<T, 96>;
  if (head_size == 128) return kKernel<T, 128>;
  return head_size == 256 ? kKernel<T, 256> : Kernel{};
}

// Two blocks share a multiprocessor. Work that nearly fills the card is not worth a merge, and the
// partials of many rows would take too much memory.
int64_t wanted_splits(const TiledAttention& plan, const Gpu& gpu) {
  constexpr int kMostRowsPerMultiprocessor = 32;
  const int64_t multiprocessors = gpu.limits().multiprocessors;
  const int64_t pieces =
      greater(plan.sequences.slots.size, ceil_div(plan.tokens(), plan.block_tokens));
  const int64_t blocks = pieces * plan.kv_heads() * plan.groups;
  const bool has_many_rows =
      plan.tokens() * plan.query_heads() > kMostRowsPerMultiprocessor * multiprocessors;
  return has_many_rows || 2 * blocks > 3 * multiprocessors ? 1 : 4 * multiprocessors / blocks;
}

}  // namespace

// Nothing that differs between the calls of one sequence may decide this, not even their strides.
bool attend_on_tensor_cores(const AttentionParams& params, Gpu& gpu) {
  if (!uses_tensor_cores(params.q.dtype, gpu) || params.sequences.capacity > kMostKeys)
    return false;
  const Kernel kernel = params.q.dtype == DType::kFloat16
                            ? choose_kernel<Float16>(params.head_size())
                            : choose_kernel<BFloat16>(params.head_size());
  if (kernel.function == nullptr || kernel.shared_bytes > gpu.limits().shared_bytes) return false;

  TiledAttention plan{{params}};
  plan.seen_keys = lesser(params.window, kMostKeys);
  plan.block_heads = lesser<int64_t>(params.heads_per_kv(), kernel.rows);
  plan.block_tokens = kernel.rows / plan.block_heads;
  plan.groups = ceil_div(params.heads_per_kv(), plan.block_heads);
  plan.is_whole = has_whole_chunks(params.q) && has_whole_chunks(params.k) &&
                  has_whole_chunks(params.v) && has_whole_chunks(params.key_cache) &&
                  has_whole_chunks(params.value_cache);
  plan.split(wanted_splits(plan, gpu), gpu);

  const int64_t pieces = Pieces{params.sequences, plan.block_tokens}.size();
  const int64_t blocks = pieces * params.kv_heads() * plan.groups * plan.splits;
  unlock_shared_memory(kernel.function, gpu);
  launch(kernel.function, {blocks, kThreads, kernel.shared_bytes}, gpu, plan);
  merge_shares(plan, gpu);
  return true;
}

}  // namespace fd
