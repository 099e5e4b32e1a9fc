# Each folder here that holds C++ sources is one program, build/bin/bench_FOLDER.
file(GLOB mains CONFIGURE_DEPENDS */main.cpp)
foreach(main IN LISTS mains)
  cmake_path(GET main PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(bench_${name} ${sources})
  target_link_libraries(bench_${name} PRIVATE kvatlas::tools)
  target_include_directories(bench_${name} PRIVATE .)
endforeach()
# It reaches NIXL through the block manager's own loader, which it includes by the path from the repository's root.
target_include_directories(bench_peers PRIVATE ${PROJECT_SOURCE_DIR})
