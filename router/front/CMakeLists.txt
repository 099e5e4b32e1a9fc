kvatlas_module(front kvatlas::routing kvatlas::net)
