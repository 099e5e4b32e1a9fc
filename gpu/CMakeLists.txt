kvatlas_module(gpu)
