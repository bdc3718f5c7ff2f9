// The jobs that runners.py writes: a header, then values, codes and scales, each padded to 64
// bytes. A runner works through them in place.
#pragma once

#include "../../csrc/problem.h"

struct alignas(64) Header {
  int64_t sizes[3];  // All zero after the last job.
  zpp::Problem problem;
};

inline void point_at(zpp::Problem& problem, char* const (&buffers)[3]) {
  problem.values = buffers[0];
  problem.codes = reinterpret_cast<uint8_t*>(buffers[1]);
  problem.scales = reinterpret_cast<float*>(buffers[2]);
}

template <typename Run>
void for_each_job(char* at, Run run) {
  for (Header* header; (header = reinterpret_cast<Header*>(at))->sizes[0];) {
    char* buffers[3];
    at += sizeof(Header);
    for (int i = 0; i < 3; ++i) {
      buffers[i] = at;
      at += (header->sizes[i] + 63) / 64 * 64;
    }
    run(*header, buffers);
  }
}
