# Compiles a text file into the router as `extern const std::string_view kvatlas::embedded::NAME`.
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
  target_sources(kvatlas_router PRIVATE ${source})
endfunction()

kvatlas_embed(dashboard_html src/dashboard/index.html)
kvatlas_embed(dashboard_css src/dashboard/style.css)
foreach(script dom charts views main)
  kvatlas_embed(dashboard_${script}_js src/dashboard/${script}.js)
endforeach()
