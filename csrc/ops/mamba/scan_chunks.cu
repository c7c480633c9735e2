// The scan of long sequences, whose chunks run side by side. The recurrence is linear, so a chunk
// turns a state s into decay * s + gain, where the gain is what it makes of a state of zeros.
//
// 1. Each sequence's first chunk is scanned. Meanwhile each middle chunk finds its decay and gain.
// 2. The state is carried from chunk to chunk, at one multiply-add for each of its numbers.
// 3. Each later chunk is scanned from the state that enters it.
//
// All arithmetic is plain float32, with no tensor cores. Chunks count from their sequence's first
// row, so the rest of the batch changes no bit.
#include "ops/mamba/scan_walk.cuh"

namespace fd::scan {
namespace {

struct Chunk {
  Span span;
  int64_t begin, end;

  FD_SHARED bool is_empty() const { return begin >= end; }
  FD_SHARED bool is_first() const { return begin == span.begin; }
  FD_SHARED bool is_last() const { return end == span.end; }
};

// The host does not know the sequences' lengths. But at most one later chunk, which is any but a
// sequence's first, starts among each `chunk_size` rows of the batch. That gives it a place.
struct ChunksParams : ScanParams {
  // At each place, first the gain and decay of the chunk before, and then the entering state.
  AnyArray<4> carried;  // contiguous, in whole quads
  Matrix<float> decays;
  bool is_last_pass = false;

  FD_SHARED int64_t num_places() const { return ceil_div(sequences.num_rows, chunk_size); }
  FD_SHARED int64_t place_of(int64_t row) const { return row / chunk_size; }

  FD_SHARED Chunk chunk_from(const Span& span, int64_t begin) const {
    return {span, begin, lesser(begin + chunk_size, span.end)};
  }

  FD_SHARED Chunk later_chunk(int64_t place) const {
    const Span span = sequences.span_of(place * chunk_size);
    if (!span.is_live() || span.begin >= place * chunk_size) return {};
    return chunk_from(span, place * chunk_size + span.begin % chunk_size);
  }

  // First chunks come first in the grid, since they take longest.
  FD_SHARED int64_t num_first_chunks() const { return is_last_pass ? 0 : sequences.num_spans(); }
  FD_SHARED int64_t num_chunks() const { return num_first_chunks() + num_places(); }

  FD_SHARED Chunk chunk(int64_t index) const {
    if (index >= num_first_chunks()) return later_chunk(index - num_first_chunks());
    const Span span = sequences.span(index);
    return chunk_from(span, span.begin);
  }
};

// Steps 1 and 3.
template <class T, int kQuads, bool kWhole>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor / kQuads)
    scan_chunks_kernel(FD_PARAMS ChunksParams params) {
  const Tile tile = Tile::of_block(params);
  const Chunk chunk = params.chunk(tile.run);
  const Span& span = chunk.span;
  const bool with_output = chunk.is_first() || params.is_last_pass;
  if (chunk.is_empty() || (chunk.is_last() && !with_output)) return;
  if (!span.is_live()) return write_zeros<T>(params, tile, span);

  const int64_t place = params.place_of(chunk.begin);
  State<kQuads> state = {};
  if (params.is_last_pass) {
    load_state<true>(params.carried[place], tile, state);
  } else if (chunk.is_first() && span.past > 0) {
    load_state<kWhole>(params.state[span.slot], tile, state);
  }
  const float decay = walk<T, kWhole>(params, tile, chunk.begin, chunk.end, with_output, state);
  if (chunk.is_last()) {
    store_state<kWhole>(params.state[span.slot], tile, state);
  } else if (!params.is_last_pass) {
    store_state<true>(params.carried[place + 1], tile, state);
    if (threadIdx.x == 0 && tile.first_row == 0) params.decays[place + 1].set(tile.head, decay);
  }
}

constexpr int kCarryThreads = 256, kCarriesInFlight = 8;

FD_SHARED int64_t carry_blocks_per_place(const ChunksParams& params) {
  return ceil_div(params.carried.strides[0], kCarryThreads * kQuad);
}

// Step 2. A thread at a sequence's second chunk takes a quad of the state through all the rest.
__global__ void __launch_bounds__(kCarryThreads) scan_carry_kernel(FD_PARAMS ChunksParams params) {
  const unsigned blocks = carry_blocks_per_place(params);
  const int64_t second = blockIdx.x / blocks, size = params.carried.strides[0];
  const int64_t at = (int64_t{blockIdx.x % blocks} * kCarryThreads + threadIdx.x) * kQuad;
  const Chunk chunk = params.later_chunk(second);
  if (at >= size || chunk.is_empty() || chunk.begin != chunk.span.begin + params.chunk_size) return;

  const int64_t last = second + params.place_of(chunk.span.end - 1 - chunk.begin);
  const int64_t head = at / params.carried.strides[1];
  const auto quad_at = [&](int64_t place) {
    return reinterpret_cast<Quad<float>*>(params.carried.data) + (place * size + at) / kQuad;
  };
  Quad<float> state = load(quad_at(second));
  for (int64_t first = second + 1; first <= last; first += kCarriesInFlight) {
    Quad<float> gains[kCarriesInFlight];
    float decays[kCarriesInFlight];
#pragma unroll
    for (int i = 0; i < kCarriesInFlight; ++i) {
      const int64_t place = lesser(first + i, last);
      gains[i] = load(quad_at(place)), decays[i] = params.decays[place][head];
    }
#pragma unroll
    for (int i = 0; i < kCarriesInFlight; ++i) {
#pragma unroll
      for (int n = 0; n < kQuad; ++n) state.values[n] = fmaf(state[n], decays[i], gains[i][n]);
      if (first + i <= last) store(quad_at(first + i), state);
    }
  }
}

}  // namespace

void run_in_chunks(const ScanParams& given, Gpu& gpu) {
  ChunksParams params{given};
  const int64_t places = params.num_places(), heads = params.heads(), rows = params.head_size();
  const int64_t cols = ceil_div(params.state_size(), kQuad) * kQuad, size = heads * rows * cols;
  params.carried = {reinterpret_cast<char*>(gpu.scratch<float>(places * size)),
                    DType::kFloat32,
                    {places, heads, rows, cols},
                    {size, rows * cols, cols, 1}};
  params.decays = {gpu.scratch<float>(places * heads), places, heads, heads};
  with_form(params, [&]<class T, int kQuads, bool kWhole> {
    const auto kernel = scan_chunks_kernel<T, kQuads, kWhole>;
    launch(kernel, {Tile::count(params, params.num_chunks()), kThreads}, gpu, params);
    launch(scan_carry_kernel, {places * carry_blocks_per_place(params), kCarryThreads}, gpu,
           params);
    params.is_last_pass = true;
    launch(kernel, {Tile::count(params, params.num_chunks()), kThreads}, gpu, params);
  });
}

}  // namespace fd::scan
