kvatlas_module(events kvatlas::base simdjson::simdjson)
