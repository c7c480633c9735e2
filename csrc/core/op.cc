#include "core/op.h"

#include "core/call.h"
#include "core/overlap.h"

namespace fd {
namespace {

std::vector<Op>& table() {
  static std::vector<Op> ops;
  return ops;
}

void check_alignment(const Arg& arg) {
  if (arg.numel() > 0 && reinterpret_cast<uintptr_t>(arg.data) % size_of(arg.dtype) != 0) {
    arg.reject("must be aligned to the size of its elements");
  }
}

// Kernels work on rows in parallel, so a write that another index can see would be a race.
void check_exclusive(const Arg& written, Args args) {
  if (overlaps_itself(written)) written.reject("is written in place, but its elements overlap");
  for (const Arg& other : args) {
    if (&other != &written && other.is_tensor && may_overlap(written, other)) {
      written.reject("is written in place, but shares memory with ", other.name());
    }
  }
}

}  // namespace

const Arg* Args::find(const char* name) const {
  for (const Arg& arg : *this) {
    if (arg.name() == name || (*arg.name() == *name && strcmp(arg.name(), name) == 0)) return &arg;
  }
  return nullptr;
}

const Arg& Args::named(const char* name) const {
  const Arg* arg = find(name);
  if (arg == nullptr) fail(ErrorKind::kRuntime, "it reads ", name, ", which it does not declare");
  return *arg;
}

const Arg& Args::or_none(const char* name) const {
  static constexpr Parameter kAbsent = tensor("an absent argument").optional();
  static const Arg none{.parameter = &kAbsent};
  const Arg* arg = find(name);
  return arg ? *arg : none;
}

RegisterOp::RegisterOp(Op op) {
  if (op.parameters.size() > kMostParameters)
    fail(ErrorKind::kRuntime, op.name, " has too many parameters");
  Op form = op;
  form.parameters.clear();
  size_t first_gained = kMostParameters;
  for (const Parameter& parameter : op.parameters) {
    if (parameter.later_form) {
      table().push_back(form);
      form.name = parameter.later_form, form.first_form = op.name;
      // A call may give this form's parameters, and leave out those of the forms between.
      first_gained = lesser(first_gained, form.parameters.size());
      for (Parameter& each : std::span(form.parameters).subspan(first_gained))
        each.takes_none = true;
    }
    form.parameters.push_back(parameter);
  }
  table().push_back(form);
}

const std::vector<Op>& all_ops() { return table(); }

const Op& find_op(std::string_view name) {
  for (const Op& op : table()) {
    if (name.starts_with(op.name[0]) && name == op.name) return op;
  }
  fail(ErrorKind::kRuntime, "the compiled kernels have no op ", name,
       ": they are older than the Python code. Reinstall fastdeploy-ops");
}

void run_op(const Op& op, Args args, Host& host) {
  try {
    for (const Arg& arg : args) {
      if (!arg.is_tensor) continue;
      check_alignment(arg);
      if (arg.parameter->is_written) check_exclusive(arg, args);
    }
    Call call(op, args, host);
    op.run(call);
    call.finish();
  } catch (const Error& error) {
    fail(error.kind, op.name, ": ", error.what());
  }
}

}  // namespace fd
