// Greedy decoding with llama.cpp, for ctypes.
#include <algorithm>

#include "llama.h"

namespace {

void start_quietly() {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
}

int vocab_size(llama_context* context) {
  return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
}

// Feeds `count` tokens to each sequence, after `past`, and keeps the logits of its last `kept`.
int decode(llama_context* context, const int* ids, int sequences, int count, int past, int kept) {
  llama_batch batch = llama_batch_init(sequences * count, 0, 1);
  batch.n_tokens = sequences * count;
  for (int i = 0; i < batch.n_tokens; ++i) {
    batch.token[i] = ids[i];
    batch.pos[i] = past + i % count;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = i / count;
    batch.logits[i] = i % count >= count - kept;
  }
  const int status = llama_decode(context, batch);
  llama_batch_free(batch);
  return status;
}

}  // namespace

extern "C" {

int quantize(const char* from, const char* to, int file_type) {
  start_quietly();
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = static_cast<llama_ftype>(file_type);
  return llama_model_quantize(from, to, &params);
}

llama_model* load_model(const char* path) {
  start_quietly();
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

int score(llama_context* context, const int* ids, int count, float* logits) {
  const int status = decode(context, ids, 1, count, 0, count);
  if (status == 0) std::copy_n(llama_get_logits(context), 1L * count * vocab_size(context), logits);
  return status;
}

// Writes each sequence's likeliest next token.
int feed(llama_context* context, const int* ids, int sequences, int count, int past, int* next) {
  const int status = decode(context, ids, sequences, count, past, 1), vocab = vocab_size(context);
  for (int i = 0; status == 0 && i < sequences; ++i) {
    const float* logits = llama_get_logits_ith(context, (i + 1) * count - 1);
    next[i] = std::max_element(logits, logits + vocab) - logits;
  }
  return status;
}
}
