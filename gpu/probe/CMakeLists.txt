# What the transfer benchmark and the tests need around the transfer engine. It is not installed.
kvatlas_module(probe kvatlas::gpu)
if(cuda_found)
  kvatlas_add_cuda(kvatlas_probe)
endif()
