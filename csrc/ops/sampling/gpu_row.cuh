// The phases of row.h on the GPU.
//
// A cluster's blocks share the scan, and each gets every tile's peak. They then share each later
// phase too, unless the first block continues alone, which is quicker when little work is left.
#pragma once

#include "ops/sampling/gpu_list.cuh"
#include "ops/sampling/gpu_patches.cuh"
#include "ops/sampling/gpu_tiles.cuh"

namespace fd {

// A block's arrays: in shared memory if they fit, and otherwise in global memory.
struct Workspace {
  PatchTable table;
  uint32_t* peaks;  // as levels, which have an atomic maximum
  float* luck;      // each tile's bound
  int* agenda;      // the tiles that a phase has to read

  static int64_t bytes(const RowsShape& shape) {
    const int64_t per_tile = shape.edited_ids > 0 ? 24 : 12;
    return ceil_div<int64_t>(shape.max_tiles() * per_tile + shape.max_patches() * sizeof(Patch),
                             16) *
           16;
  }

  __device__ __forceinline__ Workspace(char* memory, const RowsShape& shape) {
    const int tiles = shape.max_tiles(), marked_tiles = shape.edited_ids > 0 ? tiles : 0;
    table.marks = reinterpret_cast<uint64_t*>(memory);
    table.starts = reinterpret_cast<int*>(table.marks + marked_tiles);
    agenda = table.starts + marked_tiles;
    peaks = reinterpret_cast<uint32_t*>(agenda + tiles);
    luck = reinterpret_cast<float*>(peaks + tiles);
    table.patches = reinterpret_cast<Patch*>(luck + tiles);
  }
};

class GpuRow {
 public:
  __device__ __forceinline__ explicit GpuRow(const Workspace& space)
      : space_(space), tiles_(space.table) {}

  __device__ __forceinline__ Key scan(const RowInput& input) {
    cluster_sync();  // every block is running, and done with its previous row
    blocks_ = cluster_size();
    list_floor_ = kNanKey;
    num_tiles_ = input.num_tiles();
    const int num_patches = build_patches(space_.table, input);
    tiles_.open(input, num_patches);
    tiles_.on_dtype([&]<class T>(T) { find_peaks<T>(); });
    cluster_sync();
    if (num_patches > 0) {
      for (int slot = threadIdx.x; slot < num_patches; slot += blockDim.x) {
        const Patch patch = space_.table.patches[slot];
        atomicMax(space_.peaks + patch.id() / kTileSize - input.first_tile(),
                  level_of(patch.value));
      }
      __syncthreads();
    }
    return best_ = find_best();
  }

  __device__ __forceinline__ bool continue_alone() {
    blocks_ = 1;
    return cluster_rank() == 0;
  }

  __device__ __forceinline__ bool leads() const { return threadIdx.x == 0 && cluster_rank() == 0; }

  template <class Body>
  __device__ __forceinline__ void for_each(int64_t count, Body body) const {
#pragma unroll 4
    for (int i = cluster_rank() * blockDim.x + threadIdx.x; i < count; i += blocks_ * blockDim.x)
      body(i);
  }

  __device__ __forceinline__ int count(Key floor) {
    int count = 0;
    for_each_chunk(floor, [&](const Chunk&, uint32_t admitted) { count += count_bits(admitted); });
    return reduce(count, Sum{});
  }

  template <class Weights>
  __device__ __forceinline__ Mass weigh(Key floor, const Weights weights) {
    Mass total = 0;
    if (floor >= list_floor_) {
      for_each_listed(floor, [&](Key key) {
        MassSum<float> sum;
        sum.add(weights.mass(value_of(key)));
        total += join_halves(sum.high, sum.low);
      });
    } else {
      for_each_chunk(floor, [&](const Chunk& chunk, uint32_t admitted) {
        MassSum<float> sum;
#pragma unroll
        for (int i = 0; i < kChunkSize; ++i)
          sum.add(admitted >> i & 1 ? weights.mass(chunk.values[i]) : 0);
        total += join_halves(sum.high, sum.low);
      });
    }
    return reduce(total, Sum{});
  }

  template <class Weights>
  __device__ __forceinline__ Entrant race(Key floor, const Track<Weights>& track) {
    Entrant leader;
    if (best_ < floor) return leader;
    if (floor >= list_floor_) {
      for_each_listed(floor, [&](Key key) { track.enter(key, kInfinity, leader); });
      return reduce(leader, Max{});
    }
    leader = set_pace(floor, track);
    const Cut cut(floor);
    const auto is_hopeful = [&](int tile) {
      const float log_weight = track.weights.log_weight(peak(tile));
      return may_admit(cut, tile) && log_weight >= track.least_log_weight &&
             log_weight + space_.luck[tile] >= leader.score;
    };
    for_each_tile(is_hopeful, [&](int tile) {
      const Chunk chunk = tiles_.read(tile);
      const float luck = space_.luck[tile];
      uint32_t hopeful = admitted_by(cut, chunk);
#pragma unroll
      for (int i = 0; i < kChunkSize; ++i) {
        if (track.weights.log_weight(chunk.values[i]) + luck < leader.score) hopeful &= ~(1u << i);
      }
      for (; hopeful != 0; hopeful &= hopeful - 1) {
        const int i = lowest_bit(hopeful);
        track.enter(key_of(chunk.at(i), chunk.first_id + i), luck, leader);
      }
    });
    return reduce(leader, Max{});
  }

  // The k-th highest peak of interleaved groups of tiles. Frequent tokens have low ids, and so fall
  // into different groups.
  __device__ __forceinline__ Key floor_from_peaks(int k) {
    const int groups = lesser(k <= kListSize / 16 ? kListSize / 4 : kListSize, num_tiles_);
    if (k > groups) return kLowestFloor;
    list_floor_ = kNanKey;
    __syncthreads();  // the list has been read
    for (int group = threadIdx.x; group < groups; group += blockDim.x) {
      uint32_t level = kLowestLevel;
      for (int tile = group; tile < num_tiles_; tile += groups)
        level = greater(level, space_.peaks[tile]);
      list().keys[group] = make_key(level, group);
    }
    return last_tie(list().select(groups, k));
  }

  __device__ __forceinline__ int collect(Key floor, Key end) {
    struct Filled {
      int count;
    };
    int& filled = shared<Filled>().count;
    // The last count has been read. for_each_chunk has barriers before the next use.
    __syncthreads();
    if (threadIdx.x == 0) filled = 0;
    const Cut too_high(end);
    for_each_chunk(floor, [&](const Chunk& chunk, uint32_t admitted) {
      admitted &= ~admitted_by(too_high, chunk);
      if (admitted == 0) return;
      for (int slot = atomicAdd(&filled, count_bits(admitted)); admitted != 0 && slot < kListSize;
           admitted &= admitted - 1) {
        const int i = lowest_bit(admitted);
        list().keys[slot++] = key_of(chunk.at(i), chunk.first_id + i);
      }
    });
    __syncthreads();
    list_size_ = filled;
    list_floor_ = end > best_ && list_size_ <= kListSize ? floor : kNanKey;
    return list_size_;
  }

  __device__ __forceinline__ Key listed(int rank) { return list().select(list_size_, rank); }

  template <class Emit>
  __device__ __forceinline__ void rank_list(Emit emit) {
    list().rank_all(list_size_, emit);
  }

 private:
  __device__ __forceinline__ static KeyList& list() { return shared<KeyList>(); }

  template <class T, class Combine>
  __device__ __forceinline__ T reduce(T value, Combine combine) const {
    return blocks_ == 1 ? block_reduce(value, combine) : cluster_reduce(value, combine);
  }

  __device__ __forceinline__ float peak(int tile) const { return value_at(space_.peaks[tile]); }

  __device__ __forceinline__ bool may_admit(const Cut& cut, int tile) const {
    return peak(tile) >= cut.least_for(tiles_.first_id(tile));
  }

  __device__ __forceinline__ static uint32_t admitted_by(const Cut& cut, const Chunk& chunk) {
    uint32_t admitted = 0;
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      admitted |= uint32_t{chunk.values[i] >= cut.least_for(chunk.first_id + i)} << i;
    }
    return admitted;
  }

  template <class T>
  __device__ __forceinline__ void find_peaks() {
    constexpr int kInFlight = 8 / sizeof(T);  // 64 bytes a thread
    // Each lane of a team writes the peak to a different block.
    const bool writes = team_lane() < blocks_;
    uint32_t* const peaks =
        blocks_ > 1 && writes ? in_block(team_lane(), space_.peaks) : space_.peaks;
    const int step = kInFlight * num_teams();
    for (int first = cluster_rank() * step; first < num_tiles_; first += blocks_ * step) {
      StoredChunk<T> chunks[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        chunks[i] = tiles_.fetch<T>(first + i * num_teams() + team_idx());
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int tile = first + i * num_teams() + team_idx();
        const uint32_t level =
            warp_reduce(level_of(tiles_.peak(chunks[i], tile)), Max{}, kTeamSize);
        if (writes && tile < num_tiles_) peaks[tile] = level;
      }
    }
  }

  __device__ __forceinline__ Key find_best() const {
    Key best_tile = kNoKey;
    for (int tile = threadIdx.x; tile < num_tiles_; tile += blockDim.x) {
      best_tile = greater(best_tile, make_key(space_.peaks[tile], tile));
    }
    best_tile = block_reduce(best_tile, Max{});
    if (!is_token(best_tile)) return best_tile < kLowestFloor ? kNoKey : kNanKey;
    // One team a warp reads the tile, which spares the block another barrier.
    Key best = kNoKey;
    if (lane_idx() < kTeamSize) {
      const Chunk chunk = tiles_.read(id_of(best_tile));
#pragma unroll
      for (int i = 0; i < kChunkSize; ++i) {
        if (chunk.values[i] == value_of(best_tile)) {
          best = greater(best, make_key(level_of_key(best_tile), chunk.first_id + i));
        }
      }
    }
    return from_lane(0, warp_reduce(best, Max{}, kTeamSize));
  }

  // Bounds the luck of this block's tiles, and finds a score to beat: each thread tries the holder
  // of its most hopeful tile, and the last one the best token.
  template <class Weights>
  __device__ __forceinline__ Entrant set_pace(Key floor, const Track<Weights>& track) {
    const Cut cut(floor);
    float hope = -kInfinity;
    int holder = -1;
    for (int tile = first_own_tile(); tile < num_tiles_; tile += blocks_ * blockDim.x) {
      if (!may_admit(cut, tile)) continue;
      const int number = tiles_.first_id(tile) / kTileSize;
      const auto draw = track.clocks.of_tile(number);
      space_.luck[tile] = Clocks::luck_bound<float>(draw.first);
      const float bound = track.weights.log_weight(peak(tile)) + space_.luck[tile];
      if (bound > hope) hope = bound, holder = Clocks::holder(number, draw);
    }
    Key key = holder >= 0 ? key_of(tiles_.read_one(holder), holder) : kNoKey;
    if (threadIdx.x == blockDim.x - 1) key = best_;
    Entrant leader;
    if (key >= floor) track.enter(key, kInfinity, leader);
    return reduce(leader, Max{});
  }

  // Runs of a warp's width go to each block in turn, which spreads the likely tokens.
  __device__ __forceinline__ int first_own_tile() const {
    return (warp_idx() * blocks_ + cluster_rank()) * kWarpSize + lane_idx();
  }

  // Gathers this block's wanted tiles first, so that the few that a phase needs load in parallel.
  template <class IsWanted, class Body>
  __device__ __forceinline__ void for_each_tile(IsWanted is_wanted, Body body) {
    int& size = shared<AgendaSize>().count;
    __syncthreads();  // the last agenda is done
    if (threadIdx.x == 0) size = 0;
    __syncthreads();
    for (int tile = first_own_tile(); tile < num_tiles_; tile += blocks_ * blockDim.x) {
      if (is_wanted(tile)) space_.agenda[atomicAdd(&size, 1)] = tile;
    }
    __syncthreads();
    for (int i = team_idx(), end = size; i < end; i += num_teams()) body(space_.agenda[i]);
  }

  // Calls body(chunk, the ids that `floor` admits) for each chunk that may have some.
  template <class Body>
  __device__ __forceinline__ void for_each_chunk(Key floor, Body body) {
    const Cut cut(floor);
    for_each_tile([&](int tile) { return may_admit(cut, tile); },
                  [&](int tile) {
                    const Chunk chunk = tiles_.read(tile);
                    body(chunk, admitted_by(cut, chunk));
                  });
  }

  template <class Body>
  __device__ __forceinline__ void for_each_listed(Key floor, Body body) const {
    for (int i = threadIdx.x; i < list_size_; i += blockDim.x) {
      if (list().keys[i] >= floor) body(list().keys[i]);
    }
  }

  struct AgendaSize {
    int count;
  };

  const Workspace space_;
  GpuTiles tiles_;
  int blocks_ = 1, num_tiles_ = 0, list_size_ = 0;
  Key best_ = kNoKey;
  Key list_floor_ = kNanKey;  // the list holds every key from here up
};

}  // namespace fd
