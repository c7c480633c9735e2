#include <vector>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "ops/speculation/ngram.h"

namespace fd {
namespace {

constexpr int kChunk = 64;

// Whether a match longer than `length` could end in the chunk at `ids`: it would have to agree
// with both ends of the pattern. The compiler vectorises this.
bool could_improve(const int64_t* ids, const Search& search, int64_t length) {
  const int64_t newest = search.recent(0), oldest = search.recent(length);
  uint64_t any = 0;
  for (int i = 0; i < kChunk; ++i) {
    // Only 0 borrows into a clear sign bit, and SSE2 has no 64-bit comparison.
    const uint64_t difference = (ids[i] ^ newest) | (ids[i - length] ^ oldest);
    any |= (difference - 1) & ~difference;
  }
  return any >> 63;
}

void improve(Match& best, const Search& search, Vector<const int64_t> source, int64_t origin) {
  const int64_t ends = source.size - 1;  // a match needs a successor
  for (int64_t begin = 0; begin < ends && best.length < search.longest; begin += kChunk) {
    const bool can_filter = source.stride == 1 && begin >= best.length && begin + kChunk <= ends;
    if (can_filter && !could_improve(source.data + begin, search, best.length)) continue;
    for (int64_t end = begin; end < lesser(begin + kChunk, ends); ++end) {
      const int64_t length = search.match_length(source, end);
      if (length > best.length) best = {length, origin + end};
    }
  }
}

Vector<const int64_t> find_drafts(const Search& search) {
  Match best{};
  improve(best, search, search.prompt, 0);
  improve(best, search, search.history, search.prompt.size);
  return search.drafts(best);
}

}  // namespace

template <>
void run_simd<kIsa>(const NgramParams& params) {
  const int64_t batch = params.this_time.size;
  int64_t room = params.budget, ids = 0;
  for (int64_t row = 0; row < batch; ++row) {
    const Search search = params.search(row);
    room -= params.is_active(row);
    ids += search.prompt.size + search.history.size;
  }

  std::vector<Vector<const int64_t>> drafts(batch);
  if (room > 1) {
    parallel_for(batch, ids / batch * sizeof(int64_t), [&](int64_t row, int64_t end) {
      for (; row < end; ++row) drafts[row] = find_drafts(params.search(row));
    });
  }
  for (int64_t row = 0; row < batch; ++row) {
    params.commit(row, drafts[row], room);
    room -= params.demand(row, drafts[row]);
  }
}

}  // namespace fd
