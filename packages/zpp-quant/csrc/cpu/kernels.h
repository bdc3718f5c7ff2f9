// What every instruction set implements, and how one is chosen.
#pragma once

#include <cstring>

#include "../gains.h"

// Marking functions, not files, keeps new instructions out of inline functions that files share.
#define ZPP_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define ZPP_BEGIN_TARGET(set) \
  ZPP_PRAGMA(clang attribute push(__attribute__((target(set))), apply_to = function))
#define ZPP_END_TARGET ZPP_PRAGMA(clang attribute pop)
#else
#define ZPP_BEGIN_TARGET(set) ZPP_PRAGMA(GCC push_options) ZPP_PRAGMA(GCC target(set))
#define ZPP_END_TARGET ZPP_PRAGMA(GCC pop_options)
#endif

#define ZPP_INLINE inline __attribute__((always_inline))
#define ZPP_UNROLL ZPP_PRAGMA(GCC unroll 16)

namespace zpp {

// A tile is whole blocks of one row, few enough to stay in the first-level cache.
inline int tile_shift(const Problem& problem) {
  return problem.block_shift > 11 ? problem.block_shift : 11;
}

inline int64_t tiles_per_row(const Problem& problem) {
  return ceil_shift(problem.columns, tile_shift(problem));
}

// The pieces to measure, or else the tiles of all rows.
inline int64_t task_count(const Problem& problem) {
  if (problem.action == Action::kMeasure) return problem.piece_count;
  return problem.rows * tiles_per_row(problem);
}

// Works through the tasks [first, last). False for an unknown format.
using Kernel = bool(const Problem& problem, int64_t first, int64_t last);
Kernel run_avx512, run_avx2, run_neon, run_portable;

struct InstructionSet {
  const char* name;
  Kernel* kernel;
};

// Those that this processor has, fastest first, and then one with no name.
const InstructionSet* instruction_sets();

bool run_on_threads(Kernel* kernel, const Problem& problem, int threads);

}  // namespace zpp
