kvatlas_module(api kvatlas::proxy)
