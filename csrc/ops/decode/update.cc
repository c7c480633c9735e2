#include "ops/decode/update.h"

#include "core/call.h"

namespace fd {
namespace {

void run(Call& call) {
  const auto& [stop_flags, not_need_stop, this_time, encoder, decoder, input_ids, stop_nums,
               next_tokens, is_block_step] = call.args.first_of<9>();
  const Extent rows = at_least(this_time.vector<int32_t>().size);
  UpdateParams params{.stop_flags = stop_flags.vector<const bool>(rows),
                      .is_block_step = is_block_step.vector<const bool>(rows),
                      .this_time = this_time.vector<int32_t>(),
                      .encoder = encoder.vector<int32_t>(rows),
                      .decoder = decoder.vector<int32_t>(rows),
                      .input_ids = input_ids.matrix<int64_t>(rows, at_least(1)),
                      .next_tokens = next_tokens.vector<const int64_t>(rows),
                      .stop_nums = stop_nums.vector<const int64_t>(1),
                      .not_need_stop = not_need_stop.vector<bool>(1)};
  if (not_need_stop.device.is_cpu() == call.on_cpu()) return call.launch(params);

  // The copy would refuse too, but only after the kernel had joined the graph.
  if (call.gpu().is_capturing()) {
    not_need_stop.reject("must be on the GPU while a CUDA graph is captured");
  }
  params.not_need_stop.data = call.gpu().scratch<bool>(1);
  call.launch(params);
  call.copy_to_host(params.not_need_stop.data, not_need_stop);
}

const RegisterOp op(
    {.name = "update_inputs",
     .parameters = {tensor("stop_flags"), tensor("not_need_stop").in_place().or_on_cpu(),
                    tensor("seq_lens_this_time").in_place(), tensor("seq_lens_encoder").in_place(),
                    tensor("seq_lens_decoder").in_place(), tensor("input_ids").in_place(),
                    tensor("stop_nums"), tensor("next_tokens"), tensor("is_block_step")},
     .run = run});

}  // namespace
}  // namespace fd
