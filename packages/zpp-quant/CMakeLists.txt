cmake_minimum_required(VERSION 3.18...3.30)
project(zpp_quant LANGUAGES CXX)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_core csrc/bindings.cpp csrc/portable.cpp csrc/avx2.cpp)
target_compile_features(_core PRIVATE cxx_std_17)
# A fused multiply-add rounds once where the reference rounds twice.
target_compile_options(_core PRIVATE -ffp-contract=off -Wall -Wextra)

install(TARGETS _core DESTINATION zpp_quant)
