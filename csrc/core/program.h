// A fixed sequence of ops on the CPU, run without going back to Python. A step of a small model has
// hundreds of calls, each of which finds the interpreter pushed out of the cache by the weights.
//
// Values are numbered: the program's inputs first, and then each op's outputs in turn. Sizes are
// not a part of it, and every op checks its arguments as in any other call.
#pragma once

#include "core/op.h"

namespace fd {

class Program {
 public:
  explicit Program(int num_inputs) : num_inputs_(num_inputs), last_uses_(num_inputs, -1) {}

  // Where `args` has a tensor, `sources` has its number.
  void add(const Op& op, std::vector<Arg> args, std::vector<int> sources);

  int num_inputs() const { return num_inputs_; }

  // Only the last op's outputs come from `host`, and they are the result.
  void run(std::vector<Tensor> inputs, Host& host) const;

 private:
  struct Step {
    const Op* op;
    std::vector<Arg> args;
    std::vector<int> sources;
  };

  const int num_inputs_;
  std::vector<Step> steps_;
  std::vector<int> last_uses_;  // each value's last step
};

}  // namespace fd
