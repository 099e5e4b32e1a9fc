kvatlas_module(blockmgr kvatlas::events kvatlas::transport kvatlas::gpu PkgConfig::prometheus)
# Without full inlining, GCC misreads msgpack's own pair of operator new and operator delete.
set_source_files_properties(src/group/messages.cpp PROPERTIES COMPILE_OPTIONS -Wno-mismatched-new-delete)
