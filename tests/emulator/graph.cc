// CUDA graphs. A capture runs nothing, and a replay uses the arguments that were captured.
#include <cuda_runtime.h>

#include <utility>

using namespace emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new Stream{current_device()};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (&resolve(stream) == &resolve(nullptr)) return refuse("the default stream cannot be captured");
  if (stream->capture) return refuse("the stream is being captured already");
  stream->capture = new Graph;
  ++open_captures;
  return cudaSuccess;
}

// No mode lets a thread allocate while it captures, which is stricter than CUDA.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!stream->capture) return refuse("the stream is not being captured");
  *graph = std::exchange(stream->capture, nullptr);
  --open_captures;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  *executable = new Graph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  ++counts.graph_launches;
  for (const auto& node : *executable) {
    if (std::string error = node(resolve(stream)); !error.empty()) return refuse(std::move(error));
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(executable);
}
