// A cluster takes a span of a row. Each of its blocks keeps the marks of one tile in shared memory,
// and reads a share of the id lists, sending each mark to the block that owns the token.
#include "cuda/launch.cuh"
#include "ops/decode/penalty.h"

namespace fd {
namespace {

constexpr int kThreads = 256;

// 16 bytes of logits, and their marks.
template <class T>
constexpr int kPacketSize = sizeof(uint4) / sizeof(T);

template <class T, int kSize>
struct alignas(sizeof(uint4)) Packet {
  T values[kSize];
};

struct TiledPenalty : PenaltyParams {
  int tile;       // a multiple of the packet size
  int64_t spans;  // in a row
};

__device__ __forceinline__ void mark_span(const TiledPenalty& params, int64_t row, int64_t first,
                                          Mark* marks) {
  const int64_t low = greater<int64_t>(first, 0);
  const int64_t high = lesser(first + cluster_size() * params.tile, params.logits.cols);
  params.for_each_list(row, [&](Vector<const int64_t> ids, Mark mark) {
    constexpr int kInFlight = 4;
    const int threads = cluster_size() * kThreads;
    for (int64_t i = cluster_rank() * kThreads + threadIdx.x; i < ids.size;
         i += kInFlight * threads) {
      int64_t held[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        held[k] = i + k * threads < ids.size ? ids[i + k * threads] : -1;
      }
#pragma unroll
      for (const int64_t id : held) {
        if (id < low || id >= high) continue;
        const int col = static_cast<int>(id - first);
        Mark* owned = in_block(col / params.tile, marks + col % params.tile);
        mark == kGeneratedOnce ? atomicAdd(owned, mark) : atomicOr(owned, mark);
      }
    }
  });
}

template <class T>
__device__ __forceinline__ void penalise_tile(Vector<T> logits, int64_t first, int tile,
                                              const Mark* marks, const RowPenalty& penalty) {
  constexpr int kSize = kPacketSize<T>, kInFlight = 4;
  using Logits = Packet<T, kSize>;
  const auto penalised = [&](T logit, Mark mark) {
    return from_float<T>(penalty.apply(to_float(logit), mark));
  };
  // Whole packets lie in [begin, end), counted from `first`.
  const int width =
      static_cast<int>(lesser<int64_t>(tile, greater<int64_t>(logits.size - first, 0)));
  const int begin = first < 0 ? kSize : 0;
  const int end = logits.stride == 1 ? greater(width / kSize * kSize, begin) : begin;

  for (int at = begin + threadIdx.x * kSize; at < end; at += kInFlight * kThreads * kSize) {
    Logits held[kInFlight];
    bool changes[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int col = at + k * kThreads * kSize;
      Mark any = penalty.temperature != 1;
      if (col < end && !any) {
        for (const Mark mark : reinterpret_cast<const Packet<Mark, kSize>*>(marks + col)->values) {
          any |= mark;
        }
      }
      changes[k] = col < end && any;
      if (changes[k]) held[k] = load(reinterpret_cast<const Logits*>(logits.data + (first + col)));
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (!changes[k]) continue;
      const int col = at + k * kThreads * kSize;
      const auto own = *reinterpret_cast<const Packet<Mark, kSize>*>(marks + col);
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        held[k].values[i] = penalised(held[k].values[i], own.values[i]);
      store(reinterpret_cast<Logits*>(logits.data + (first + col)), held[k]);
    }
  }

  // The row's ragged ends, or all of a strided row.
  for (int i = threadIdx.x; i < begin + width - end; i += kThreads) {
    const int col = i < begin ? i : i - begin + end;
    if (within(first + col, logits.size)) {
      logits.set(first + col, penalised(logits[first + col], marks[col]));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) penalty_kernel(FD_PARAMS TiledPenalty params) {
  const int64_t item = cluster_idx(), row = item / params.spans;
  const Vector<T> logits = params.logits.as<T>()[row];
  // Tiles start on 16-byte boundaries, so the first may start a little before the row.
  const int64_t lead =
      logits.stride == 1 ? reinterpret_cast<uintptr_t>(logits.data) % sizeof(uint4) / sizeof(T) : 0;
  const int64_t first = item % params.spans * cluster_size() * params.tile - lead;

  Mark* marks = reinterpret_cast<Mark*>(dynamic_shared());
  for (int col = threadIdx.x * 4; col < params.tile; col += kThreads * 4) {
    *reinterpret_cast<Packet<Mark, 4>*>(marks + col) = {};
  }
  cluster_sync();
  mark_span(params, row, first, marks);
  cluster_sync();
  penalise_tile(logits, first + cluster_rank() * params.tile, params.tile, marks,
                params.penalty(row));
}

template <class T>
void launch_tiles(const PenaltyParams& params, const Gpu& gpu) {
  // Each span reads the whole history, so spans are few. Tiles stay small enough for several blocks
  // to share a multiprocessor, one reading ids while another moves logits.
  constexpr int64_t kTileWorthABlock = 4096, kLargestTile = 10240;
  const int64_t width = params.logits.cols + kPacketSize<T> - 1;
  static_assert(kLargestTile * sizeof(Mark) <= 48 << 10, "more would have to be unlocked");
  int cluster = 1;
  while (cluster < kLargestCluster && cluster * kTileWorthABlock < width) cluster *= 2;
  const LaunchShape largest{1, kThreads, kLargestTile * sizeof(Mark)};
  cluster = spread_over_clusters(penalty_kernel<T>, largest, cluster, gpu).cluster;
  const int64_t spans = ceil_div(width, cluster * kLargestTile);
  const int tile = ceil_div(width, spans * cluster * kPacketSize<T>) * kPacketSize<T>;
  const LaunchShape shape{params.logits.rows * spans * cluster, kThreads,
                          static_cast<int>(tile * sizeof(Mark)), cluster};
  launch(penalty_kernel<T>, shape, gpu, TiledPenalty{params, tile, spans});
}

}  // namespace

void run_cuda(const PenaltyParams& params, Gpu& gpu) {
  with_float_type(params.logits.dtype, [&]<class T>(T) { launch_tiles<T>(params, gpu); });
}

}  // namespace fd
