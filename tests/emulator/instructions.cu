// Runs each instruction of cuda/tensor_cores.cuh alone, in one warp, for
// tests/ops/test_tensor_cores.py. It needs no library, so that test can build it for a card too.
#include "cuda/intrinsics.cuh"
#include "cuda/tensor_cores.cuh"

namespace fd {
namespace {

constexpr int kLanes = 32;

enum class Probe {
  kMmaFloat16,
  kMmaBFloat16,
  kPackPairs,
  kFmaPairs,
  kMoveBits,
  kLoad,
  kLoadTransposed,
  kCopyOddLanes,
  kLoadFromOneBank,
  kMissingWait,
  kStrayCopy,
};

struct ProbeParams {
  Probe probe;
  const Fragment* in;  // three for each lane
  Fragment* out;       // one for each lane
};

__device__ Fragment compute(Probe probe, const Fragment* in) {
  const Fragment left = load(in), right = load(in + 1);
  const Sums sums = bit_cast<Sums>(load(in + 2));
  if (probe == Probe::kPackPairs) {
    return {pack_pair<Float16>(sums.values[0], sums.values[1]),
            pack_pair<BFloat16>(sums.values[2], sums.values[3])};
  }
  const uint32_t *a = left.words, *b = right.words;
  if (probe == Probe::kFmaPairs)
    return {fma_pairs<Float16>(a[0], a[1], a[2]), fma_pairs<BFloat16>(b[0], b[1], b[2])};
  if (probe == Probe::kMoveBits)
    return {spread_bytes(a[0], false), spread_bytes(a[0], true), mask_and_flip(a[0], a[1], a[2])};
  return bit_cast<Fragment>(probe == Probe::kMmaFloat16
                                ? mma<Float16>(left, right.words[0], right.words[1], sums)
                                : mma<BFloat16>(left, right.words[0], right.words[1], sums));
}

__device__ Fragment move(Probe probe, const Fragment* in) {
  auto& chunks = shared<Fragment[8 * kLanes]>();
  Fragment* const own = chunks + threadIdx.x * (probe == Probe::kLoadFromOneBank ? 8 : 1);
  copy_async(probe == Probe::kStrayCopy ? own + 8 * kLanes : own, in,
             probe != Probe::kCopyOddLanes || threadIdx.x % 2 == 1);
  commit_copies();
  if (probe != Probe::kMissingWait) commit_copies();
  wait_for_copies<1>();
  __syncthreads();
  if (probe == Probe::kCopyOddLanes || probe == Probe::kMissingWait) return *own;
  return probe == Probe::kLoadTransposed ? load_matrices<true>(own) : load_matrices<false>(own);
}

__global__ void probe_kernel(FD_PARAMS ProbeParams params) {
  const Fragment* in = params.in + 3 * threadIdx.x;
  store(params.out + threadIdx.x,
        params.probe < Probe::kLoad ? compute(params.probe, in) : move(params.probe, in));
}

}  // namespace

// Returns what went wrong, or null.
extern "C" [[gnu::visibility("default")]] const char* run_probe(int probe, const Fragment* in,
                                                                Fragment* out,
                                                                cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = {1, 1, 1};
  config.blockDim = {kLanes, 1, 1};
  config.stream = stream;
  const cudaError_t status =
      cudaLaunchKernelEx(&config, probe_kernel, ProbeParams{Probe(probe), in, out});
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace fd
