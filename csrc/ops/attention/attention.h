// cached_attention: append to each sequence's keys and values, then attend to them causally.
#pragma once

#include "core/sequences.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

// Where a running softmax starts. It is finite, so that hidden keys weigh e^-inf and not e^NaN.
inline constexpr float kLowestScore = -__FLT_MAX__;

// A token's place in a cache, whose pages are whole slots, or blocks that a table deals out.
struct Place {
  int64_t page, row;
};

struct AttentionParams {
  static constexpr int kMostHeadSize = 256;

  AnyArray<3> q, k, v;
  AnyArray<4> key_cache, value_cache;
  Sequences sequences;
  float scale;
  AnyArray<3> out;
  Matrix<const int32_t> block_tables;  // each slot's pages, if given
  int64_t window;                      // the most keys that a query sees, its own included
  float softcap;                       // if positive, the bound that scores approach
  int block_shift;                     // a block has 2^this rows
  Alarm bad_block;

  // A page that the cache lacks counts as the nearest that it has.
  FD_SHARED Place place_of(const Span& span, int64_t position) const {
    if (block_tables.cols == 0) return {span.slot, position};
    const int64_t page = block_tables[span.slot][position >> block_shift];
    return {clamped(page, key_cache.sizes[0] - 1), position & (key_cache.sizes[2] - 1)};
  }

  // Reports such pages. `place_of` is in the innermost loop, so this is apart from it: `threads`
  // threads call it for each token of a live span, and share the table when it is the span's last.
  FD_SHARED void check_pages(const Span& span, int64_t token, int thread, int threads) const {
    if (block_tables.cols == 0 || token + 1 != span.end) return;
    for (int64_t i = thread; i <= span.position_of(token) >> block_shift; i += threads)
      bad_block.check(within(block_tables[span.slot][i], key_cache.sizes[0]));
  }

  FD_SHARED static AnyVector row_at(const AnyArray<4>& cache, Place place, int64_t head) {
    return cache[place.page][head][place.row];
  }

  // The first key that the query at this position sees.
  FD_SHARED int64_t first_key(int64_t position) const {
    return greater<int64_t>(position + 1 - window, 0);
  }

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
