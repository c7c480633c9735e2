// Greedy decoding with llama.cpp, for ctypes.
#include <algorithm>

#include "llama.h"

extern "C" {

llama_model* load_model(const char* path) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  return llama_model_load_from_file(path, llama_model_default_params());
}

llama_context* open_context(llama_model* model, int sequences, int length, int threads,
                            bool flash) {
  llama_context_params params = llama_context_default_params();
  params.n_seq_max = sequences;
  params.n_ctx = params.n_batch = sequences * length;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.no_perf = true;
  return llama_init_from_model(model, params);
}

// Feeds `count` tokens to each sequence, after `past`, and writes each one's likeliest next token.
int feed(llama_context* context, const int* ids, int sequences, int count, int past, int* next) {
  llama_batch batch = llama_batch_init(sequences * count, 0, 1);
  batch.n_tokens = sequences * count;
  for (int i = 0; i < batch.n_tokens; ++i) {
    batch.token[i] = ids[i];
    batch.pos[i] = past + i % count;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = i / count;
    batch.logits[i] = i % count == count - 1;
  }
  const int status = llama_decode(context, batch);
  llama_batch_free(batch);
  const int vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  for (int i = 0; status == 0 && i < sequences; ++i) {
    const float* logits = llama_get_logits_ith(context, (i + 1) * count - 1);
    next[i] = std::max_element(logits, logits + vocab) - logits;
  }
  return status;
}
}
