cmake_minimum_required(VERSION 3.18...3.30)
project(zpp_quant LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_core NO_EXTRAS csrc/bindings.cpp csrc/cpu/dispatch.cpp csrc/cpu/portable.cpp
                    csrc/cpu/avx2.cpp csrc/cpu/avx512.cpp csrc/cpu/neon.cpp)
# A fused multiply-add rounds once where the reference rounds twice.
target_compile_options(_core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT APPLE)  # There, a second OpenMP beside torch's ends the process.
  target_link_libraries(_core PRIVATE OpenMP::OpenMP_CXX)
endif()

install(TARGETS _core DESTINATION zpp_quant)
# The CUDA kernels ship as source, which NVRTC compiles for the GPU at hand.
install(DIRECTORY csrc/cuda DESTINATION zpp_quant/csrc)
install(FILES csrc/codecs.h csrc/gains.h csrc/problem.h DESTINATION zpp_quant/csrc)
