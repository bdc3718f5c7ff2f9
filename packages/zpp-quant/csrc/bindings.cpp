// The Python module. It takes addresses that Python has checked, so it does not link libtorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels.h"

namespace zpp {
namespace {

namespace py = pybind11;

// The addresses of values, codes and scales; whether values are bf16; rows; columns.
using Matrix = std::tuple<uintptr_t, uintptr_t, uintptr_t, bool, int64_t, int64_t>;
// Bits, block size, whether to rotate, and the key of the signs.
using Settings = std::tuple<int, int, bool, uint64_t>;

// What this processor can run, fastest first.
const std::vector<std::pair<std::string, const Kernels*>>& available() {
  static const auto sets = [] {
    std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef ZPP_HAS_AVX2
    if (__builtin_cpu_supports("avx2")) found.emplace_back("avx2", &kAvx2);
#endif
    found.emplace_back("portable", &kPortable);
    return found;
  }();
  return sets;
}

const Kernels& find(const std::string& name) {
  for (const auto& [candidate, kernels] : available()) {
    if (candidate == name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

template <typename Visit>
void for_each_span(const std::string& name, const Settings& settings, const Matrix& matrix,
                   Visit visit) {
  const Kernels& kernels = find(name);
  const auto [bits, block_size, rotate, key] = settings;
  const auto [values, codes, scales, is_bfloat16, rows, columns] = matrix;
  const Scheme scheme{bits, block_size, rotate, key};
  const int64_t whole = columns - columns % block_size;
  for (int64_t row = 0; row < rows; ++row) {
    Span span{reinterpret_cast<char*>(values) + row * columns * (is_bfloat16 ? 2 : 4),
              is_bfloat16 ? Dtype::kBfloat16 : Dtype::kFloat32,
              reinterpret_cast<uint8_t*>(codes) + row * ((columns * bits + 7) / 8),
              reinterpret_cast<float*>(scales) + row * ((columns + block_size - 1) / block_size),
              0,
              whole};
    visit(kernels, scheme, span);
    span.begin = whole;
    span.end = columns;
    visit(kPortable, scheme, span);
  }
}

void encode(const std::string& name, const Settings& settings, const Matrix& matrix) {
  for_each_span(name, settings, matrix,
                [](auto& kernels, auto& scheme, auto& span) { kernels.encode(scheme, span); });
}

void decode(const std::string& name, const Settings& settings, const Matrix& matrix,
            bool accumulate) {
  for_each_span(name, settings, matrix, [=](auto& kernels, auto& scheme, auto& span) {
    kernels.decode(scheme, span, accumulate);
  });
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : available()) names.push_back(entry.first);
  return names;
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.def("instruction_sets", instruction_sets);
  module.def("encode", encode, py::call_guard<py::gil_scoped_release>());
  module.def("decode", decode, py::call_guard<py::gil_scoped_release>());
}

}  // namespace zpp
