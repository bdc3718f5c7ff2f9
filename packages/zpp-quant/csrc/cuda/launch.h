#pragma once

#include "../problem.h"

namespace zpp::cuda {

// Queues the kernel on `stream` and returns at once: null, or what went wrong.
const char* launch(const Problem& problem, int device, void* stream);

}  // namespace zpp::cuda
