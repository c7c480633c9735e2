// llama.cpp's sampler chain on a row of logits, for ctypes.
#include <vector>

#include "llama.h"

extern "C" {

// Top-k goes before the temperature, which gives the same distribution and is llama.cpp's faster
// order.
llama_sampler* make_chain(float temperature, int top_k, float top_p) {
  llama_sampler_chain_params params = llama_sampler_chain_default_params();
  params.no_perf = true;
  llama_sampler* chain = llama_sampler_chain_init(params);
  if (top_k > 0) llama_sampler_chain_add(chain, llama_sampler_init_top_k(top_k));
  llama_sampler_chain_add(chain, llama_sampler_init_temp(temperature));
  llama_sampler_chain_add(chain, llama_sampler_init_top_p(top_p, 1));
  llama_sampler_chain_add(chain, llama_sampler_init_dist(0));
  return chain;
}

// The chain takes a list of candidates, so filling it is part of every draw.
void draw(llama_sampler* chain, const float* logits, int rows, int width, int64_t* ids) {
  static std::vector<llama_token_data> candidates;
  candidates.resize(width);
  for (int row = 0; row < rows; ++row, logits += width) {
    for (int id = 0; id < width; ++id) candidates[id] = {id, logits[id], 0};
    llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
    llama_sampler_apply(chain, &array);
    ids[row] = array.data[array.selected].id;
  }
}
}
