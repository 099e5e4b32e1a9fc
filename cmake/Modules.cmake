# kvatlas_module(NAME [LIBRARY...]) defines the static library kvatlas::NAME from the current folder, which holds:
#
#   include/kvatlas/NAME/   public headers, which are installed and stay compatible: <kvatlas/NAME/file.hpp>
#   internal/NAME/          headers for the modules that link this one: "NAME/file.hpp"
#   src/                    sources, and the headers that no other module sees: "file.hpp"
#
# A module can include only what it links, so the compiler enforces the boundaries. Each library must be defined before
# the module that links it, which rules out cycles.
function(kvatlas_module name)
  foreach(library IN LISTS ARGN)
    if(library MATCHES "^kvatlas::" AND NOT TARGET ${library})
      message(FATAL_ERROR "kvatlas::${name} may not link ${library}, which is defined after it")
    endif()
  endforeach()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
  add_library(kvatlas_${name} STATIC ${sources})
  add_library(kvatlas::${name} ALIAS kvatlas_${name})
  set_target_properties(kvatlas_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(kvatlas_${name} PUBLIC cxx_std_20)
  target_include_directories(kvatlas_${name}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/internal>
    PRIVATE src)
  target_link_libraries(kvatlas_${name} PUBLIC ${ARGN})
endfunction()
