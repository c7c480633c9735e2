// cached_attention: append to each sequence's keys and values, then attend to them causally.
#pragma once

#include "core/sequences.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

// Where a running softmax starts. It is finite, so that hidden keys weigh e^-inf and not e^NaN.
inline constexpr float kLowestScore = -__FLT_MAX__;

struct AttentionParams {
  static constexpr int kMostHeadSize = 256;

  AnyArray<3> q, k, v;
  AnyArray<4> key_cache, value_cache;
  Sequences sequences;
  float scale;
  AnyArray<3> out;

  FD_SHARED int64_t tokens() const { return q.sizes[0]; }
  FD_SHARED int64_t query_heads() const { return q.sizes[1]; }
  FD_SHARED int64_t kv_heads() const { return k.sizes[1]; }
  FD_SHARED int64_t heads_per_kv() const { return query_heads() / kv_heads(); }
  FD_SHARED int head_size() const { return static_cast<int>(q.sizes[2]); }
};

template <Isa>
void run_simd(const AttentionParams& params);
void run_cuda(const AttentionParams& params, Gpu& gpu);

}  // namespace fd
