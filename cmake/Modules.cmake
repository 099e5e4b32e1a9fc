# Defines the library kvatlas::NAME from the current folder's src/.
#
# Public headers are included as <kvatlas/NAME/file.hpp>. Private ones are included by their path from the
# repository's root, which is on the include path only inside this build.
function(kvatlas_module name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_library(kvatlas_${name} STATIC ${sources})
  add_library(kvatlas::${name} ALIAS kvatlas_${name})
  set_target_properties(kvatlas_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(kvatlas_${name} PUBLIC cxx_std_20)
  target_include_directories(kvatlas_${name} PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(kvatlas_${name} PUBLIC fmt::fmt Threads::Threads)
  foreach(library IN LISTS ARGN)
    if(TARGET ${library} OR NOT library MATCHES "^kvatlas::")
      target_link_libraries(kvatlas_${name} PUBLIC ${library})
    endif()
  endforeach()
endfunction()
