#include "ops/decode/history.h"

#include "core/call.h"

namespace fd {
namespace {

void run(Call& call) {
  const auto& [pre_ids, input_ids, this_time, encoder, decoder, step_idx, stop_flags] =
      call.args.first_of<7>();
  const int64_t batch = this_time.vector<const int32_t>().size;
  const Extent rows = at_least(batch);
  const HistoryParams params{.batch = batch,
                             .pre_ids = pre_ids.matrix<int64_t>(rows),
                             .input_ids = input_ids.matrix<const int64_t>(rows),
                             .encoder = encoder.vector<const int32_t>(rows),
                             .decoder = decoder.vector<const int32_t>(rows),
                             .step_idx = step_idx.vector<const int64_t>(rows),
                             .stop_flags = stop_flags.vector<const bool>(rows)};

  if (call.checks_contents()) {
    HistoryParams host = params;
    host.encoder = call.on_host(encoder).vector<const int32_t>();
    host.decoder = call.on_host(decoder).vector<const int32_t>();
    host.step_idx = call.on_host(step_idx).vector<const int64_t>();
    host.stop_flags = call.on_host(stop_flags).vector<const bool>();
    for (int64_t row = 0; row < batch; ++row) {
      if (!host.records(row)) continue;
      if (host.step_idx[row] >= host.pre_ids.cols) {
        step_idx.reject("is ", host.step_idx[row], " in row ", row, ", but pre_ids_all has ",
                        host.pre_ids.cols, " columns");
      }
      if (host.fed_column(row) >= host.input_ids.cols) {
        encoder.reject("is ", host.encoder[row], " in row ", row, ", but input_ids has ",
                       host.input_ids.cols, " columns");
      }
    }
  }
  call.launch(params);
}

const RegisterOp op({.name = "set_value_by_flags_and_idx",
                     .parameters = {tensor("pre_ids_all").in_place(), tensor("input_ids"),
                                    tensor("seq_lens_this_time"), tensor("seq_lens_encoder"),
                                    tensor("seq_lens_decoder"), tensor("step_idx"),
                                    tensor("stop_flags")},
                     .run = run});

}  // namespace
}  // namespace fd
