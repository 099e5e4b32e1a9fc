kvatlas_module(tools kvatlas::router kvatlas::blockmgr kvatlas::indexer kvatlas::transport tomlplusplus::tomlplusplus)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/main.cpp)
  add_executable(kvatlas main.cpp)
  target_link_libraries(kvatlas PRIVATE kvatlas::tools)
  target_compile_definitions(kvatlas PRIVATE KVATLAS_VERSION="${PROJECT_VERSION}")
endif()
