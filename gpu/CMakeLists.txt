kvatlas_module(gpu kvatlas::base)
include(cuda/Cuda.cmake)
add_subdirectory(probe)
if(NOT cuda_found)
  return()
endif()
kvatlas_add_cuda(kvatlas_gpu)

# The static runtime loads the driver when it is first used, so the program also starts where there is none. An
# installed package carries the archive, so that its users need no toolkit.
set(installed_runtime lib/kvatlas/libcudart_static.a)
target_link_libraries(kvatlas_gpu PRIVATE
  $<BUILD_INTERFACE:${cuda_runtime}> $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${installed_runtime}> ${CMAKE_DL_LIBS} rt)
install(FILES ${cuda_runtime} DESTINATION lib/kvatlas COMPONENT development)
