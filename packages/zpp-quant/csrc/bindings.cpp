// The Python module. It takes addresses that Python has checked, so it does not link libtorch.
#include <pybind11/pybind11.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <stdexcept>
#include <string>

#include "cpu/kernels.h"

namespace zpp {
namespace {

namespace py = pybind11;

Problem parse(const std::string& bytes) {
  Problem problem;
  if (bytes.size() != sizeof problem) {
    throw std::runtime_error("zpp_quant's extension is from another version; install it again");
  }
  std::memcpy(&problem, bytes.data(), sizeof problem);
  return problem;
}

py::list names() {
  py::list found;
  for (auto* set = instruction_sets(); set->name; ++set) found.append(set->name);
  return found;
}

void run_cpu(const std::string& problem, const std::string& name, int threads) {
  auto* set = instruction_sets();
  while (set->name && name != set->name) ++set;
  if (!set->name) throw std::invalid_argument("this processor cannot run " + name);
  if (!run_on_threads(set->kernel, parse(problem), threads)) {
    throw std::invalid_argument("there is no kernel for this format");
  }
}

// Only advice, so a refusal changes nothing.
void prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage,
                  end = (address + size) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.def("instruction_sets", names);
#ifdef _OPENMP
  module.attr("has_threads") = true;
#else
  module.attr("has_threads") = false;
#endif
  module.def("prefer_huge_pages", prefer_huge_pages);
  module.def("run_cpu", run_cpu, py::call_guard<py::gil_scoped_release>());
}

}  // namespace zpp
