// An op with a choice of planted faults, to show that the emulator catches each.
#include "core/call.h"
#include "cuda/launch.cuh"

namespace fd {
namespace {

constexpr int kThreads = 128;

enum class Fault {
  kNothing,
  kMissingBarrier,
  kMisalignedLoad,
  kStrayWrite,
  kSkippedBarrier,
  kMissingWrite,
  kHugeBlock,
  kHostRead,
  kBlockPastBounds,
  kWrongDevice,
  kWrongStream,
  kForeignStream,
  kHugeStaticShared,
  kSharedWithoutOptIn,
  kLoadBeforeWait,
  kMissingWait,
};

struct ReverseParams {
  const int32_t* in;
  int32_t* out;
  Fault fault;
};

// The emulator remembers a kernel's shared memory, so each size gets a kernel of its own.
template <int kSharedWords>
__global__ void __launch_bounds__(kThreads) reverse_kernel(FD_PARAMS ReverseParams params) {
  auto& staged = shared<int32_t[kSharedWords]>();
  const int i = threadIdx.x;
  if (params.fault == Fault::kMissingWait) return;
  const int32_t* quad = params.in + i / 4 * 4 + (params.fault == Fault::kMisalignedLoad && i == 0);
  const uint4 words = load(reinterpret_cast<const uint4*>(quad));
  wait_for_kernel_before();
  staged[i] = i % 4 == 0 ? words.x : i % 4 == 1 ? words.y : i % 4 == 2 ? words.z : words.w;

  if (params.fault == Fault::kSkippedBarrier && i == 0) return;
  if (params.fault != Fault::kMissingBarrier) __syncthreads();
  if (params.fault == Fault::kMissingWrite && i == 0) return;
  store(params.out + i + (params.fault == Fault::kStrayWrite), staged[kThreads - 1 - i]);
}

void run(Call& call) {
  const auto& [values, fault] = call.args.first_of<2>();
  const auto in = values.vector<const int32_t>(kThreads);
  const ReverseParams params{in.data, call.output().vector<int32_t>().data, Fault(fault.integer)};
  if (params.fault == Fault::kHostRead) in[0];

  const bool early = params.fault == Fault::kLoadBeforeWait || params.fault == Fault::kMissingWait;
  LaunchConfig config({.blocks = 1, .threads = kThreads, .starts_early = early}, call.gpu());
  auto kernel = reverse_kernel<kThreads>;
  std::optional<CurrentDevice> other;
  const int other_ordinal = 1 - call.gpu().ordinal();
  switch (params.fault) {
    case Fault::kHugeBlock:
      config.blockDim.x = 2048;
      break;
    case Fault::kBlockPastBounds:
      config.blockDim.x += kWarpSize;
      break;
    case Fault::kWrongDevice:
      other.emplace(other_ordinal), config.stream = nullptr;
      break;
    case Fault::kWrongStream:
      config.stream = nullptr;
      break;
    case Fault::kForeignStream:
      other.emplace(other_ordinal);
      break;
    case Fault::kHugeStaticShared:
      kernel = reverse_kernel<(49 << 10) / 4>;
      break;
    case Fault::kSharedWithoutOptIn:
      kernel = reverse_kernel<(30 << 10) / 4>, config.dynamicSmemBytes = 20 << 10;
      break;
    default:
      break;
  }
  check_cuda(cudaLaunchKernelEx(&config, kernel, params));
}

const RegisterOp op({.name = "faulty_reverse",
                     .parameters = {tensor("values"), integer("fault")},
                     .outputs = {"out"},
                     .infer = [](Args) -> OutputSpecs { return {{DType::kInt32, {kThreads}}}; },
                     .run = run});

}  // namespace
}  // namespace fd
