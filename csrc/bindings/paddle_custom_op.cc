// Every op as a Paddle custom op, for static and exported programs.
//
// A parameter that takes a tensor is an input, one that takes a number is an attribute, and a
// per-row parameter is both. The outputs are the op's own, then one for each input that it writes.
#include <utility>

#include "bindings/paddle_tensor.h"
#include "core/error.h"
#include "core/op.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/core/enforce.h"

namespace fd {
namespace {

using Scalar = Parameter::Scalar;
using Attributes = std::vector<paddle::any>;

// Calls `read_input(index, arg)` for each input; it returns whether the input is present.
template <class ReadInput>
std::vector<Arg> read_args(const Op& op, const Attributes& attributes, ReadInput read_input) {
  std::vector<Arg> args(op.parameters.size());
  size_t input = 0, attribute = 0;
  for (size_t i = 0; i < args.size(); ++i) {
    Arg& arg = args[i];
    arg.parameter = &op.parameters[i];
    if (arg.parameter->takes_tensor) arg.is_tensor = read_input(input++, arg);
    if (arg.parameter->scalar == Scalar::kNo) continue;
    const paddle::any& value = attributes.at(attribute++);
    if (arg.parameter->scalar == Scalar::kReal) arg.real = paddle::any_cast<float>(value);
    if (arg.parameter->scalar == Scalar::kInteger) arg.integer = paddle::any_cast<int64_t>(value);
    if (arg.parameter->scalar == Scalar::kBool) arg.integer = paddle::any_cast<bool>(value);
  }
  return args;
}

class CustomOpHost final : public PaddleHost<Host> {
 public:
  void call(const Op& op, paddle::CustomOpKernelContext& context) {
    const auto args = read_args(op, context.Attrs(), [&](size_t input, Arg& arg) {
      const paddle::Tensor& source = context.InputAt(context.InputRangeAt(input).first);
      if (source.defined()) read(source, arg);
      return source.defined();
    });
    run_op(op, args, *this);
    for (size_t i = 0; i < new_outputs_.size(); ++i) {
      paddle::AssignTensorImpl(new_outputs_[i], context.AllMutablePlainOutput()->at(i));
    }
  }
};

std::vector<Shape> infer_shapes(const Op& op, const std::vector<Shape>& inputs,
                                const Attributes& attributes) {
  std::vector<Shape> shapes;
  const auto args = read_args(op, attributes, [&](size_t input, Arg& arg) {
    set_rank(arg, inputs[input].size());
    std::ranges::copy(inputs[input], arg.sizes);
    return arg.rank > 0 || !arg.parameter->takes_none;  // Paddle gives an absent input no shape
  });
  if (op.infer) {
    for (OutputSpec& spec : op.infer(args)) shapes.push_back(std::move(spec.shape));
  }
  return shapes;
}

std::vector<phi::DataType> infer_dtypes(const Op& op, const std::vector<phi::DataType>& inputs,
                                        const Attributes& attributes) {
  std::vector<phi::DataType> dtypes;
  const auto args = read_args(op, attributes, [&](size_t input, Arg& arg) {
    if (inputs[input] == phi::DataType::UNDEFINED) return false;
    read_dtype(inputs[input], arg);
    return true;
  });
  if (op.infer) {
    for (const OutputSpec& spec : op.infer(args)) dtypes.push_back(to_paddle(spec.dtype));
  }
  return dtypes;
}

// Paddle aborts on an exception that is not its own. Paddle 2 has none that becomes TypeError, so
// in a program every bad argument raises ValueError.
template <class Body>
auto with_paddle_errors(Body body) {
  try {
    return body();
  } catch (const Error& error) {
    if (error.kind == ErrorKind::kRuntime) {
      PADDLE_THROW(common::errors::Unavailable("%s", error.what()));
    }
    PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(common::errors::ResourceExhausted("out of memory"));
  }
}

struct Callbacks {
  paddle::KernelFunc kernel;
  paddle::InferShapeFunc shapes;
  paddle::InferDtypeFunc dtypes;
};

// Paddle takes bare function pointers, so each place in the op table gets functions of its own.
template <size_t kOp>
constexpr Callbacks kCallbacks = {
    [](paddle::CustomOpKernelContext* context) {
      with_paddle_errors([&] { CustomOpHost().call(all_ops()[kOp], *context); });
    },
    [](const auto& inputs, const auto&, const Attributes& attributes) {
      return with_paddle_errors([&] { return infer_shapes(all_ops()[kOp], inputs, attributes); });
    },
    [](const auto& inputs, const auto&, const Attributes& attributes) {
      return with_paddle_errors([&] { return infer_dtypes(all_ops()[kOp], inputs, attributes); });
    }};

void define(const Op& op, const Callbacks& callbacks) {
  std::vector<std::string> inputs, attributes, outputs(op.outputs.begin(), op.outputs.end());
  std::unordered_map<std::string, std::string> in_place;
  for (const Parameter& parameter : op.parameters) {
    const std::string name = parameter.name;
    if (parameter.scalar != Scalar::kNo) {
      const char* const types[] = {"", "bool", "int64_t", "float"};
      attributes.push_back(name + (parameter.takes_tensor ? "_scalar: " : ": ") +
                           types[static_cast<int>(parameter.scalar)]);
    }
    if (!parameter.takes_tensor) continue;
    const bool is_optional = parameter.takes_none || parameter.scalar != Scalar::kNo;
    const auto spell = [&](const std::string& text) {
      return is_optional ? paddle::Optional(text) : text;
    };
    inputs.push_back(spell(name));
    if (parameter.is_written)
      in_place[spell(name)] = outputs.emplace_back(spell(name + "_written"));
  }
  paddle::OpMetaInfoBuilder builder(custom_op_name(op.name), 0);
  builder.Inputs(std::move(inputs)).Outputs(std::move(outputs)).Attrs(std::move(attributes));
  if (!in_place.empty()) builder.SetInplaceMap(std::move(in_place));
  builder.SetKernelFn(callbacks.kernel)
      .SetInferShapeFn(callbacks.shapes)
      .SetInferDtypeFn(callbacks.dtypes);
}

}  // namespace

std::string custom_op_name(std::string_view op) {
  // Paddle takes "_grad" in a name for another op's gradient, and crashes looking for that op.
  std::string name = "fdops_" + std::string(op);
  if (const size_t at = name.find("_grad"); at != name.npos) name[at + 1] = 'G';
  return name;
}

void define_custom_ops() {
  constexpr size_t kMostOps = 80;
  const auto callbacks = []<size_t... kOp>(std::index_sequence<kOp...>) {
    return std::vector<Callbacks>{kCallbacks<kOp>...};
  }(std::make_index_sequence<kMostOps>());
  for (size_t i = 0; i < all_ops().size(); ++i) define(all_ops()[i], callbacks.at(i));
}

}  // namespace fd
