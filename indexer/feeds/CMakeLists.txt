kvatlas_module(feeds kvatlas::indexer kvatlas::transport)
