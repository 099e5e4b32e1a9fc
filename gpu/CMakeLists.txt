kvatlas_module(gpu)

# CUDA is optional. nvcc sees only the two kernel files, through plain commands: unlike CMake's CUDA language, these
# also work with the toolkit in NVIDIA's Python wheels, and can be added to a build folder that exists.
set(KVATLAS_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for where a toolkit is found")
if("$ENV{KVATLAS_CUDA}" STREQUAL "OFF")
  set(KVATLAS_CUDA OFF)
endif()
if(KVATLAS_CUDA)
  include(cuda/FindToolkit.cmake)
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
set(codes compute_75,sm_75,sm_80,sm_90)
if(cuda_version VERSION_GREATER_EQUAL 12.8)
  string(APPEND codes ,sm_100,sm_120)
endif()
foreach(kernels tile_copy probe_kernels)
  add_custom_command(OUTPUT ${kernels}.o
    COMMAND ${cuda_nvcc} ${cuda_flags} -O2 --expt-relaxed-constexpr -arch=compute_75 -code=${codes} -Xcompiler=-fPIC
      -I${PROJECT_SOURCE_DIR} -MD -MF ${kernels}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/cuda/${kernels}.cu -o ${kernels}.o
    DEPENDS cuda/${kernels}.cu DEPFILE ${kernels}.d VERBATIM)
  target_sources(kvatlas_gpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${kernels}.o)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS cuda/*.cpp)
target_sources(kvatlas_gpu PRIVATE ${sources})
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-isystem;${cuda_include}")
set_source_files_properties(src/driver.cpp src/probe.cpp PROPERTIES COMPILE_DEFINITIONS KVATLAS_WITH_CUDA)

# The static runtime loads the driver when it is first used, so the program also starts where there is none. An
# installed package carries the archive, so that its users need no toolkit.
set(installed_runtime lib/kvatlas/libcudart_static.a)
target_link_libraries(kvatlas_gpu PRIVATE
  $<BUILD_INTERFACE:${cuda_runtime}> $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${installed_runtime}> ${CMAKE_DL_LIBS} rt)
install(FILES ${cuda_runtime} DESTINATION lib/kvatlas COMPONENT development)
