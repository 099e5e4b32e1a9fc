kvatlas_module(service kvatlas::api kvatlas::proxy kvatlas::picker kvatlas::feeds PkgConfig::prometheus tomlplusplus::tomlplusplus)

include(embed.cmake)
kvatlas_embed(openapi_json src/openapi.json)
kvatlas_embed(dashboard_html src/dashboard/index.html)
kvatlas_embed(dashboard_css src/dashboard/style.css)
foreach(script dom charts views requests main)
  kvatlas_embed(dashboard_${script}_js src/dashboard/${script}.js)
endforeach()
