#include "cuda/launch.cuh"
#include "cuda/runtime.h"

namespace fd {
namespace {

// A stream of its own, since a framework's is often the default one, which cannot be captured.
class Capture {
 public:
  Capture() { check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  Capture(const Capture&) = delete;

  ~Capture() {
    if (is_open_) {
      cudaStreamEndCapture(stream_, &graph_);
      cudaGetLastError();  // or the next launch would report this capture's failure
    }
    if (graph_) cudaGraphDestroy(graph_);
    cudaStreamDestroy(stream_);
  }

  cudaGraph_t of(const std::function<void(void*)>& work) {
    // Other threads of the process may go on using the card.
    check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    is_open_ = true;
    work(stream_);
    is_open_ = false;
    check_cuda(cudaStreamEndCapture(stream_, &graph_));
    return graph_;
  }

 private:
  cudaStream_t stream_;
  cudaGraph_t graph_ = nullptr;
  bool is_open_ = false;
};

}  // namespace

Graph::Graph(const Gpu&, const std::function<void(void*)>& work) {
  cudaGraphExec_t executable;
  check_cuda(cudaGraphInstantiate(&executable, Capture().of(work), 0));
  executable_.reset(executable, cudaGraphExecDestroy);
}

void Graph::launch(const Gpu& gpu) const {
  check_cuda(cudaGraphLaunch(static_cast<cudaGraphExec_t>(executable_.get()),
                             static_cast<cudaStream_t>(gpu.stream())));
}

}  // namespace fd
