// The jobs that runners.py writes: a header, then values, codes, scales, pieces and gains, each
// padded to 64 bytes. A runner works through them in place.
#pragma once

#include "../../csrc/problem.h"

constexpr int kBuffers = 5;

struct alignas(64) Header {
  int64_t sizes[kBuffers];  // All zero after the last job.
  zpp::Problem problem;
};

inline void point_at(zpp::Problem& problem, char* const (&buffers)[kBuffers]) {
  problem.values = buffers[0];
  problem.codes = reinterpret_cast<uint8_t*>(buffers[1]);
  problem.scales = buffers[2];
  problem.pieces = reinterpret_cast<zpp::Piece*>(buffers[3]);
  problem.gains = reinterpret_cast<uint8_t*>(buffers[4]);
}

template <typename Run>
void for_each_job(char* at, Run run) {
  for (Header* header; (header = reinterpret_cast<Header*>(at))->sizes[0];) {
    char* buffers[kBuffers];
    at += sizeof(Header);
    for (int i = 0; i < kBuffers; ++i) {
      buffers[i] = at;
      at += (header->sizes[i] + 63) / 64 * 64;
    }
    run(*header, buffers);
  }
}
