// Runs jobs on the fastest instruction set of a machine with no operating system. Debian's only
// emulator of AVX-512, Bochs, is a whole PC. rom.S starts this, with the jobs already in memory.
#include "../../csrc/cpu/kernels.h"
#include "jobs.h"

extern "C" void* memcpy(void* __restrict target, const void* __restrict source, size_t size) {
  void* at = target;
  asm volatile("rep movsb" : "+D"(at), "+S"(source), "+c"(size) : : "memory");
  return target;
}

extern "C" void* memset(void* target, int byte, size_t size) {
  void* at = target;
  asm volatile("rep stosb" : "+D"(at), "+c"(size) : "a"(byte) : "memory");
  return target;
}

extern "C" __attribute__((section(".init"))) void start() {
  const zpp::InstructionSet& fastest = zpp::instruction_sets()[0];
  // On any other, the jobs stay undone and the test fails.
  if (__builtin_memcmp(fastest.name, "avx512", 4) != 0) return;
  for_each_job(reinterpret_cast<char*>(JOBS), [&](Header& header, char* const(&buffers)[kBuffers]) {
    point_at(header.problem, buffers);
    zpp::run_on_threads(fastest.kernel, header.problem, 1);
  });
}
