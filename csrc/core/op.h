// The table of ops. The bindings know nothing about an op but what stands here.
#pragma once

#include <span>
#include <string_view>

#include "core/arg.h"
#include "core/host.h"

namespace fd {

class Call;

struct OutputSpec {
  DType dtype;
  Shape shape;
};

using OutputSpecs = std::vector<OutputSpec>;

// An op's arguments, in the order of its parameters.
struct Args : std::span<const Arg> {
  using span::span;

  // By the parameter's name, which lets one `run` serve several forms of an op.
  bool has(const char* name) const { return find(name) != nullptr; }
  const Arg& named(const char* name) const;
  const Arg& or_none(const char* name) const;

  // For structured bindings: `const auto& [ids, weight] = args.first_of<2>();`
  template <size_t kCount>
  const Arg (&first_of() const)[kCount] {
    if (kCount > size()) fail(ErrorKind::kRuntime, "it reads more arguments than it declares");
    return *reinterpret_cast<const Arg(*)[kCount]>(data());
  }

 private:
  const Arg* find(const char* name) const;
};

inline constexpr size_t kMostParameters = 32;

struct Op {
  // The name, and the names and order of parameters and outputs, are stored in exported programs.
  const char* name;
  std::vector<Parameter> parameters;  // the first is a tensor
  std::vector<const char*> outputs = {};
  // The outputs' dtypes and shapes. It also runs while a program is traced, where there is no
  // data, sizes may be kUnknown, and nothing has been checked.
  OutputSpecs (*infer)(Args) = nullptr;
  // Checks the arguments, takes the outputs, and launches.
  void (*run)(Call&);
  const char* first_form = nullptr;  // filled in for the later forms of an op that has grown
};

// A static one of these adds an op to the table.
//
// Paddle loads a program only if its ops have the parameters that they were exported with. So an op
// that gains parameters enters the table once for each length of its list, and a call takes the
// shortest form that holds all but trailing Nones. `run` reads the gained ones with `or_none`.
struct RegisterOp {
  RegisterOp(Op op);
};

const std::vector<Op>& all_ops();
const Op& find_op(std::string_view name);

// Runs `op`. An Error that leaves here names the op.
void run_op(const Op& op, Args args, Host& host);

}  // namespace fd
