add_subdirectory(routing)
add_subdirectory(front)
add_subdirectory(proxy)
add_subdirectory(picker)
add_subdirectory(api)
add_subdirectory(service)

# All of the router, as one name to link.
add_library(kvatlas_router INTERFACE)
add_library(kvatlas::router ALIAS kvatlas_router)
target_link_libraries(kvatlas_router INTERFACE kvatlas::service)
