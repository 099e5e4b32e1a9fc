kvatlas_module(tools kvatlas::router kvatlas::blockmgr kvatlas::probe kvatlas::log kvatlas::relay)

# Each command registers itself, so it must be part of the program: a library's unreferenced objects are left out.
file(GLOB commands CONFIGURE_DEPENDS commands/*.cpp)
add_executable(kvatlas main.cpp ${commands})
target_link_libraries(kvatlas PRIVATE kvatlas::tools)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS KVATLAS_VERSION="${PROJECT_VERSION}")
