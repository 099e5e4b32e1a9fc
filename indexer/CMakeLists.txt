kvatlas_module(indexer kvatlas::events)
