kvatlas_module(routing kvatlas::indexer OpenSSL::Crypto)
