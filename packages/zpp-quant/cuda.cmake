# Adds the CUDA kernels to _core. ZPP_CUDA=1 in the environment demands them, and 0 leaves them out.
set(wanted "$ENV{ZPP_CUDA}")
if(NOT wanted MATCHES "^[01]?$")
  message(FATAL_ERROR "ZPP_CUDA is '${wanted}'; it must be 0, 1 or unset")
elseif(wanted STREQUAL "0")
  return()
endif()

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
             HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  if(wanted)
    message(FATAL_ERROR "ZPP_CUDA is 1, but there is no nvcc on PATH or under CUDA_HOME")
  endif()
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Those that this toolkit has. sm_89 runs sm_86's code, and newer GPUs compile the PTX.
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  foreach(architecture 70 75 80 86 90)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
      set(newest ${architecture})
    endif()
  endforeach()
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest}-virtual)
endif()

enable_language(CUDA)
target_sources(_core PRIVATE csrc/cuda/launch.cu)
target_compile_definitions(_core PRIVATE ZPP_CUDA)
set_target_properties(_core PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
                                       CUDA_RUNTIME_LIBRARY Static)
