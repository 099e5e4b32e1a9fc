kvatlas_module(log kvatlas::feeds)
