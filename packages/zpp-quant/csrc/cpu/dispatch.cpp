// Chooses an instruction set, and shares the tasks among threads.
#include <algorithm>

#include "kernels.h"

namespace zpp {

const InstructionSet* instruction_sets() {
#if defined(__x86_64__)
  static const InstructionSet sets[] = {
      {"avx512", run_avx512}, {"avx2", run_avx2}, {"portable", run_portable}, {}};
  __builtin_cpu_init();
  // Every processor with these two also has F16C, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets + 2;
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") ? sets : sets + 1;
#elif defined(__aarch64__)
  static const InstructionSet sets[] = {{"neon", run_neon}, {"portable", run_portable}, {}};
  return sets;
#else
  static const InstructionSet sets[] = {{"portable", run_portable}, {}};
  return sets;
#endif
}

bool run_on_threads(Kernel* kernel, const Problem& problem, int threads) {
  constexpr int64_t kElementsWorthAThread = 1 << 16;
  const int64_t tasks = task_count(problem);
  const int64_t parts =
      std::min<int64_t>(threads, problem.rows * problem.columns / kElementsWorthAThread);
  if (parts <= 1) return kernel(problem, 0, tasks);
  bool known = true;
  // With GCC these are torch's own threads. A team of another size would make OpenMP end some of
  // them, and start them again for torch's next operation.
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) reduction(&& : known)
#endif
  for (int64_t part = 0; part < parts; ++part) {
    known = kernel(problem, tasks * part / parts, tasks * (part + 1) / parts) && known;
  }
  return known;
}

}  // namespace zpp
