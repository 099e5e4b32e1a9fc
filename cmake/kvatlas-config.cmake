# Defines kvatlas::events, kvatlas::transport, kvatlas::indexer, kvatlas::gpu and kvatlas::blockmgr. They are static
# libraries, so whatever they link must be found again here.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(ZLIB)
find_dependency(fmt)
find_dependency(spdlog)
find_dependency(simdjson)
find_dependency(PkgConfig)
pkg_check_modules(nats QUIET IMPORTED_TARGET libnats)
pkg_check_modules(prometheus QUIET IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(zstd QUIET IMPORTED_TARGET libzstd)
if(NOT (nats_FOUND AND prometheus_FOUND AND zstd_FOUND))
  set(kvatlas_FOUND FALSE)
  set(kvatlas_NOT_FOUND_MESSAGE "kvatlas needs the development files of libnats, prometheus-cpp and libzstd")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/kvatlas-targets.cmake)
