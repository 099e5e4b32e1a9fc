cmake_minimum_required(VERSION 3.22)
project(kvatlas VERSION 0.1.0 LANGUAGES CXX)

option(KVATLAS_DEVELOPMENT "Also define the tests and benchmarks" OFF)
option(KVATLAS_WERROR "Treat compiler warnings as errors" OFF)
set(KVATLAS_SANITIZE "" CACHE STRING "Sanitizers to build with, as given to -fsanitize=")

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Modules.cmake)

add_subdirectory(events)
add_subdirectory(events/transport)
add_subdirectory(gpu)
add_subdirectory(blockmgr)
add_subdirectory(indexer)
add_subdirectory(router)
add_subdirectory(tools)

if(KVATLAS_DEVELOPMENT)
  enable_testing()
  add_subdirectory(tools/bench)
  add_subdirectory(tests)
endif()
