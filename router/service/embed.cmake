# Compiles a text file into the service as `extern const std::string_view kvatlas::embedded::NAME`.
function(kvatlas_embed name file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/embedded/${name}.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include <string_view>

namespace kvatlas::embedded {
using namespace std::string_view_literals;
extern const std::string_view @name@ = R"kvatlas(@text@)kvatlas"sv;
}
]])
  target_sources(kvatlas_service PRIVATE ${source})
endfunction()
