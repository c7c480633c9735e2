// A fixed sequence of ops, run without going back to Python. A step of a small model has hundreds
// of calls. On the CPU each would find the interpreter pushed out of the cache by the weights, and
// on a GPU they can be captured as one graph.
//
// Values are numbered: the tensors that the program keeps, then its inputs, and then each op's
// outputs in turn. Sizes are not a part of it, and every op checks its arguments as in any call.
#pragma once

#include <optional>

#include "core/op.h"
#include "core/workspace.h"

namespace fd {

class Program {
 public:
  // A value, or if there is a `shape`, the elements of each of its rows from `first` on.
  struct Source {
    int value = -1;
    int64_t first = 0;
    std::optional<Shape> shape;
  };

  Program(std::vector<Tensor> kept, int num_inputs);

  // `sources` has an entry for each argument, which counts where that is a tensor.
  void add(const Op& op, std::vector<Arg> args, std::vector<Source> sources);

  // Makes an op's output one of the results, which the host gives out in the order of the values.
  void give_out(int value) { values_.at(value).is_result = true; }

  // `stream` is for a GPU.
  void run(std::span<const Tensor> inputs, Workspace& workspace, void* stream) const;

 private:
  class Run;

  struct Step {
    const Op* op;
    std::vector<Arg> args;
    std::vector<Source> sources;
    std::vector<int> dying;  // the values that no later step reads
  };

  struct Value {
    int last_step = -1;  // stays negative for the kept tensors and the inputs
    bool is_result = false;
  };

  const std::vector<Tensor> kept_;
  const size_t num_inputs_;
  std::vector<Step> steps_;
  std::vector<Value> values_;
};

}  // namespace fd
