kvatlas_module(api kvatlas::front)
