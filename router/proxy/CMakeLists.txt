kvatlas_module(proxy kvatlas::routing kvatlas::net)
