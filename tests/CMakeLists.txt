# Debian 12 has Catch2 version 2, and Ubuntu 24.04 has version 3.
find_package(Catch2 REQUIRED)

# Tests spend their time in the optimised libraries, so their own code is built for a quick compile.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O0>")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support})
target_link_libraries(test_support PUBLIC kvatlas::events Catch2::Catch2)
# Tests may look inside a module, so they also include by the path from the repository's root.
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR})
set_source_files_properties(support/files.cpp PROPERTIES COMPILE_DEFINITIONS KVATLAS_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# tests/MODULE/ becomes build/tests/test_MODULE.
foreach(module base net events transport log gpu blockmgr indexer feeds router)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${module}/*.cpp)
  add_executable(test_${module} ${sources})
  target_link_libraries(test_${module} PRIVATE test_support kvatlas::${module})
  add_test(NAME ${module} COMMAND test_${module} "~[cuda]~[.]") # without [.], the filter would also select the hidden cases
  set_tests_properties(${module} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77)
endforeach()
target_link_libraries(test_gpu PRIVATE kvatlas::probe)

# The cases that need a GPU are a test of their own, so that ctest can report them as skipped. See support/skip.hpp.
add_test(NAME cuda COMMAND test_gpu "[cuda]")
set_tests_properties(cuda PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77)

# The model and the fault simulation run for hundreds of seeds.
set_source_files_properties(indexer/cache_model.cpp indexer/fault_simulation.cpp indexer/virtual_fleet.cpp
  indexer/engine_model.cpp indexer/late_join_simulation.cpp router/failure_simulation.cpp
  PROPERTIES COMPILE_OPTIONS -O1)

# The fuzz targets on their seeds. fuzz/CMakeLists.txt builds them for libFuzzer.
file(GLOB sources CONFIGURE_DEPENDS fuzz/*.cpp)
add_executable(test_fuzz ${sources})
target_link_libraries(test_fuzz PRIVATE test_support kvatlas::tools)
add_test(NAME fuzz COMMAND test_fuzz)
set_tests_properties(fuzz PROPERTIES ENVIRONMENT KVATLAS_LOG=off)
