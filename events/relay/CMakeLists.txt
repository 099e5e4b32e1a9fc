kvatlas_module(relay kvatlas::transport)
