kvatlas_module(proxy kvatlas::front)
