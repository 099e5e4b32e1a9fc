kvatlas_module(net kvatlas::base OpenSSL::SSL)
