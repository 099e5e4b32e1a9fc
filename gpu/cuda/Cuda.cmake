# Sets cuda_found, and defines kvatlas_add_cuda() if it is true. CUDA is optional.
set(KVATLAS_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for where a toolkit is found")
if("$ENV{KVATLAS_CUDA}" STREQUAL "OFF")
  set(KVATLAS_CUDA OFF)
endif()
if(KVATLAS_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/FindToolkit.cmake)
endif()
if(NOT cuda_found)
  if(KVATLAS_CUDA AND NOT KVATLAS_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "KVATLAS_CUDA is on, but ${cuda_problem}")
  elseif(KVATLAS_CUDA)
    message(STATUS "Building without CUDA: ${cuda_problem}")
  endif()
  return()
endif()
message(STATUS "Building with CUDA ${cuda_version}: ${cuda_nvcc}")

# One pass of the compiler serves every GPU from Turing on, and the driver compiles the PTX for those that come later.
set(cuda_codes compute_75,sm_75,sm_80,sm_90)
if(cuda_version VERSION_GREATER_EQUAL 12.8)
  string(APPEND cuda_codes ,sm_100,sm_120)
endif()

# Adds the current folder's cuda/ to a module. nvcc sees only the kernel files, through plain commands: unlike CMake's
# CUDA language, these also work with the toolkit in NVIDIA's Python wheels, and can join a build folder that exists.
function(kvatlas_add_cuda module)
  file(GLOB kernel_files CONFIGURE_DEPENDS cuda/*.cu)
  foreach(kernel_file IN LISTS kernel_files)
    cmake_path(GET kernel_file STEM name)
    add_custom_command(OUTPUT ${name}.o
      COMMAND ${cuda_nvcc} ${cuda_flags} -O2 --expt-relaxed-constexpr -arch=compute_75 -code=${cuda_codes} -Xcompiler=-fPIC
        -I${CMAKE_CURRENT_SOURCE_DIR}/src -MD -MF ${name}.d -c ${kernel_file} -o ${name}.o
      DEPENDS ${kernel_file} DEPFILE ${name}.d VERBATIM)
    target_sources(${module} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  endforeach()
  file(GLOB sources CONFIGURE_DEPENDS cuda/*.cpp)
  target_sources(${module} PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-isystem;${cuda_include}")
  target_compile_definitions(${module} PRIVATE KVATLAS_WITH_CUDA)
endfunction()
