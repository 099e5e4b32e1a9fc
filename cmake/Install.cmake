# `cmake --install` gives the program, and a package that other projects use through find_package(kvatlas).
include(CMakePackageConfigHelpers)

install(TARGETS kvatlas DESTINATION bin COMPONENT program)

install(TARGETS kvatlas_base EXPORT kvatlas ARCHIVE DESTINATION lib COMPONENT development)
foreach(module events transport gpu blockmgr indexer)
  install(TARGETS kvatlas_${module} EXPORT kvatlas ARCHIVE DESTINATION lib COMPONENT development INCLUDES DESTINATION include)
  get_target_property(folder kvatlas_${module} SOURCE_DIR)
  install(DIRECTORY ${folder}/include/ DESTINATION include COMPONENT development)
endforeach()

install(EXPORT kvatlas NAMESPACE kvatlas:: FILE kvatlas-targets.cmake DESTINATION lib/cmake/kvatlas COMPONENT development)
write_basic_package_version_file(kvatlas-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/kvatlas-config.cmake ${PROJECT_BINARY_DIR}/kvatlas-config-version.cmake
  DESTINATION lib/cmake/kvatlas COMPONENT development)
