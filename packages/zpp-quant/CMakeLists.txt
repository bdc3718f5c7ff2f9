cmake_minimum_required(VERSION 3.18...3.30)
project(zpp_quant LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_core NO_EXTRAS csrc/bindings.cpp csrc/cpu/dispatch.cpp csrc/cpu/portable.cpp
                    csrc/cpu/avx2.cpp csrc/cpu/avx512.cpp csrc/cpu/neon.cpp)
# A fused multiply-add rounds once where the reference rounds twice.
target_compile_options(_core PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0>")

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT APPLE)  # There, a second OpenMP beside torch's ends the process.
  target_link_libraries(_core PRIVATE OpenMP::OpenMP_CXX)
endif()

include(cuda.cmake)
install(TARGETS _core DESTINATION zpp_quant)
