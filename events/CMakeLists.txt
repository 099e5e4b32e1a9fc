kvatlas_module(events simdjson::simdjson)
