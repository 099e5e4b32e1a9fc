kvatlas_module(transport kvatlas::events PkgConfig::nats ${KVATLAS_ZMQ} PkgConfig::zstd ZLIB::ZLIB OpenSSL::Crypto spdlog::spdlog)
