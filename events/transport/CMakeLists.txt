kvatlas_module(transport kvatlas::events PkgConfig::nats ${KVATLAS_ZMQ} OpenSSL::Crypto)
