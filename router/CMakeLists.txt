kvatlas_module(router kvatlas::indexer kvatlas::transport OpenSSL::SSL PkgConfig::prometheus)
include(embed.cmake)
kvatlas_embed(openapi_json src/api/openapi.json)
