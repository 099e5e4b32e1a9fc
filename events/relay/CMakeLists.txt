kvatlas_module(relay kvatlas::transport kvatlas::net)
