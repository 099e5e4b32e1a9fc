kvatlas_module(blockmgr kvatlas::events kvatlas::transport kvatlas::gpu OpenSSL::SSL PkgConfig::prometheus
  ${CMAKE_DL_LIBS})
# Without full inlining, GCC misreads msgpack's own pair of operator new and operator delete.
set_source_files_properties(src/group/messages.cpp PROPERTIES COMPILE_OPTIONS -Wno-mismatched-new-delete)
