// A block walks the whole of one sequence, so the state is read once and written once.
//
// Decode is bound by that traffic. A thread issues all its loads of the state before it needs any,
// which puts 16 KB in flight for each block at N = 128, and 64 KB for a multiprocessor.
#include "cuda/settings.h"
#include "ops/mamba/scan_walk.cuh"

namespace fd {
namespace scan {
namespace {

template <class T, int kQuads, bool kWhole>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor / kQuads)
    scan_kernel(FD_PARAMS ScanParams params) {
  const Tile tile = Tile::of_block(params);
  const Span span = params.sequences.span(tile.run);
  if (!span.is_live()) return write_zeros<T>(params, tile, span);

  State<kQuads> state = {};
  if (span.past > 0) load_state<kWhole>(params.state[span.slot], tile, state);
  walk<T, kWhole>(params, tile, span.begin, span.end, true, state);
  store_state<kWhole>(params.state[span.slot], tile, state);
}

void run_in_order(const ScanParams& params, Gpu& gpu) {
  with_form(params, [&]<class T, int kQuads, bool kWhole> {
    const int64_t blocks = Tile::count(params, params.sequences.num_spans());
    launch(scan_kernel<T, kQuads, kWhole>, {blocks, kThreads}, gpu, params);
  });
}

}  // namespace
}  // namespace scan

void run_cuda(const ScanParams& params, Gpu& gpu) {
  const bool has_chunks = params.chunk_size < params.sequences.num_rows && !plain_kernels_forced();
  has_chunks ? scan::run_in_chunks(params, gpu) : scan::run_in_order(params, gpu);
}

}  // namespace fd
