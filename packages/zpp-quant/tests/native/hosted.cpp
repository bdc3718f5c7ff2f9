// Usage: runner BACKEND FILE. Runs the jobs in FILE without Python, under a sanitizer or qemu.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "../../csrc/cpu/kernels.h"
#include "jobs.h"

bool run_cuda_emulated(const zpp::Problem& problem) __attribute__((weak));

static bool run(const std::string& backend, const zpp::Problem& problem) {
  if (backend == "cuda") return run_cuda_emulated(problem);
  for (auto* set = zpp::instruction_sets(); set->name; ++set) {
    if (backend != set->name) continue;
    // In two parts, as two threads would.
    const int64_t tasks = zpp::task_count(problem);
    return set->kernel(problem, tasks / 2, tasks) && set->kernel(problem, 0, tasks / 2);
  }
  return false;
}

int main(int, char** arguments) {
  const auto size = std::filesystem::file_size(arguments[2]);
  std::vector<Header> memory(size / sizeof(Header) + 1);
  char* const jobs = reinterpret_cast<char*>(memory.data());
  std::ifstream(arguments[2], std::ios::binary).read(jobs, size);
  for_each_job(jobs, [&](Header& header, char* const(&buffers)[kBuffers]) {
    // Allocations that end with the data, so that a sanitizer sees one byte too many. Each is as
    // far from a 16-byte boundary as its tensor was.
    const void* originals[] = {header.problem.values, header.problem.codes, header.problem.scales,
                               header.problem.pieces, header.problem.gains};
    std::vector<char> copies[kBuffers];
    char* starts[kBuffers];
    for (int i = 0; i < kBuffers; ++i) {
      const int offset = reinterpret_cast<uintptr_t>(originals[i]) % 16;
      copies[i].resize(offset + header.sizes[i]);
      starts[i] = copies[i].data() + offset;
      std::copy_n(buffers[i], header.sizes[i], starts[i]);
    }
    point_at(header.problem, starts);
    if (!run(arguments[1], header.problem)) {
      std::fprintf(stderr, "%s cannot run this job\n", arguments[1]);
      std::exit(1);
    }
    for (int i = 0; i < kBuffers; ++i) std::copy_n(starts[i], header.sizes[i], buffers[i]);
  });
  std::ofstream(arguments[2], std::ios::binary).write(jobs, size);
}
