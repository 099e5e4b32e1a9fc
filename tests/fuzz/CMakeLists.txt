# A project of its own, for clang. It builds kvatlas's modules with coverage and sanitizers, and links them with the
# fuzz targets into one program.
cmake_minimum_required(VERSION 3.22)
project(kvatlas_fuzz LANGUAGES CXX)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)

set(CMAKE_BUILD_TYPE Sanitize)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(KVATLAS_CUDA OFF CACHE STRING "")
add_compile_options(-w -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fsanitize=fuzzer-no-link)
# Newer clang mangles some of fmt's templates differently from the GCC that built the library.
add_compile_definitions(_GLIBCXX_ASSERTIONS FMT_HEADER_ONLY)
add_subdirectory(${root} kvatlas EXCLUDE_FROM_ALL)

file(GLOB targets CONFIGURE_DEPENDS fuzz.cpp *_targets.cpp)
add_executable(fuzz ${targets} ${root}/tests/support/files.cpp)
target_compile_definitions(fuzz PRIVATE KVATLAS_SOURCE_DIR="${root}")
target_include_directories(fuzz PRIVATE ${root})
# Only the modules guide the search.
target_compile_options(fuzz PRIVATE -fno-sanitize=fuzzer-no-link)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer,address,undefined -fuse-ld=lld)
target_link_libraries(fuzz PRIVATE kvatlas::tools)
