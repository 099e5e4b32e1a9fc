# A project of its own, for clang. It compiles only the decoders' sources, and links them into one program.
cmake_minimum_required(VERSION 3.22)
project(kvatlas_fuzz LANGUAGES CXX)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
include(${root}/cmake/Dependencies.cmake)

set(patterns
  blockmgr/src/disk/* blockmgr/src/group/messages
  events/src/* events/src/dynamo/* events/src/engine/*
  events/transport/src/environment events/transport/src/log events/transport/src/zmq/zmq_socket
  events/transport/src/logfile/byte_stream events/transport/src/logfile/l* events/transport/src/nats_credentials
  indexer/src/*
  router/src/api/json_body router/src/api/query router/src/api/token_scan
  router/src/fleet/fleet router/src/fleet/unknown_models router/src/fleet/worker_spec
  router/src/http/address router/src/http/message router/src/http/parser
  router/src/proxy/inference_request router/src/proxy/model_list router/src/proxy/usage_reader
  router/src/proxy/response_homes router/src/replicas/replica_report
  tools/src/cli/table tools/src/status/status tools/src/mock/request tools/src/mock/vocabulary
  tools/src/cli/config_file tools/src/serve/worker_lists tools/src/workload/trace
  tools/src/logs/frame_streams tools/src/logs/log_input tools/src/logs/log_state tools/src/logs/timeline)
list(TRANSFORM patterns REPLACE "(.+)" "${root}\\1.cpp")
file(GLOB decoders CONFIGURE_DEPENDS ${patterns})
file(GLOB targets CONFIGURE_DEPENDS fuzz.cpp *_targets.cpp)

add_executable(fuzz ${decoders} ${targets} ${root}/tests/support/files.cpp)
set_target_properties(fuzz PROPERTIES CXX_STANDARD 20 CXX_SCAN_FOR_MODULES OFF)
target_compile_definitions(fuzz PRIVATE KVATLAS_SOURCE_DIR="${root}" _GLIBCXX_ASSERTIONS)
target_include_directories(fuzz PRIVATE
  ${root} ${root}/events/include ${root}/events/transport/include ${root}/indexer/include ${root}/blockmgr/include)
target_compile_options(fuzz PRIVATE -w -g1 -ffunction-sections -fsanitize=address,undefined -fno-sanitize-recover=all)
# Only the decoders guide the search. The targets' own code is built for a quick compile.
set_source_files_properties(${decoders} PROPERTIES COMPILE_OPTIONS "-O1;-fsanitize=fuzzer-no-link")
# Newer clang spells one of this file's fmt templates differently from the GCC that built the library.
set_property(SOURCE ${root}/events/src/dynamo/msgpack_to_json.cpp PROPERTY COMPILE_DEFINITIONS FMT_HEADER_ONLY)
# Functions that no target calls are dropped, so that what they need is not compiled.
target_link_options(fuzz PRIVATE -fsanitize=fuzzer,address,undefined -fuse-ld=lld -Wl,--gc-sections)
target_link_libraries(fuzz PRIVATE fmt::fmt simdjson::simdjson spdlog::spdlog tomlplusplus::tomlplusplus
  OpenSSL::Crypto PkgConfig::nats PkgConfig::zstd ZLIB::ZLIB ${KVATLAS_ZMQ} Threads::Threads)
