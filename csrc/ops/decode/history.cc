#include "ops/decode/history.h"

#include "ops/decode/reading.h"

namespace fd {
namespace {

void run(Call& call) {
  const Arg &pre_ids = history_arg(call, "pre_ids_all"), &input_ids = call["input_ids"];
  const Arg &encoder = call["seq_lens_encoder"], &decoder = call["seq_lens_decoder"];
  const Arg &step_idx = call["step_idx"], &stop_flags = call["stop_flags"];
  const int64_t batch = call["seq_lens_this_time"].vector<const int32_t>().size;
  const Extent rows = at_least(batch);
  const HistoryParams params{.batch = batch,
                             .pre_ids = read_generated<int64_t>(call, pre_ids, batch),
                             .input_ids = input_ids.matrix<const int64_t>(rows),
                             .encoder = encoder.vector<const int32_t>(rows),
                             .decoder = decoder.vector<const int32_t>(rows),
                             .step_idx = step_idx.vector<const int64_t>(rows),
                             .stop_flags = stop_flags.vector<const bool>(rows),
                             .bad_step = call.alarm(step_idx),
                             .bad_encoder = call.alarm(encoder)};

  if (call.checks_contents()) {
    const HistoryRoom room(call, params.pre_ids, pre_ids, step_idx);
    HistoryParams host = params;
    host.encoder = call.on_host(encoder).vector<const int32_t>();
    host.decoder = call.on_host(decoder).vector<const int32_t>();
    host.step_idx = call.on_host(step_idx).vector<const int64_t>();
    host.stop_flags = call.on_host(stop_flags).vector<const bool>();
    for (int64_t row = 0; row < batch; ++row) {
      if (!host.records(row)) continue;
      room.expect(row, 1);
      if (host.fed_column(row) >= host.input_ids.cols) {
        encoder.reject("is ", host.encoder[row], " in row ", row, ", but input_ids has ",
                       host.input_ids.cols, " columns");
      }
    }
  }
  call.launch(Each<HistoryParams>{params});
}

const RegisterOp op({.name = "set_value_by_flags_and_idx",
                     .parameters = {tensor("pre_ids_all").in_place(), tensor("input_ids"),
                                    tensor("seq_lens_this_time"), tensor("seq_lens_encoder"),
                                    tensor("seq_lens_decoder"), tensor("step_idx"),
                                    tensor("stop_flags")},
                     .run = run});

const RegisterOp op_2026({.name = "set_value_by_flags_and_idx_2026",
                          .parameters = {tensor("token_ids_all").in_place(), tensor("input_ids"),
                                         tensor("seq_lens_this_time"), tensor("seq_lens_encoder"),
                                         tensor("seq_lens_decoder"), tensor("prompt_lens"),
                                         tensor("step_idx"), tensor("stop_flags")},
                          .run = run});

}  // namespace
}  // namespace fd
