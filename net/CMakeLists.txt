kvatlas_module(net kvatlas::base OpenSSL::SSL)
# src/asio.cpp compiles Asio once, so that each source that uses it need not.
target_compile_definitions(kvatlas_net PUBLIC BOOST_ASIO_SEPARATE_COMPILATION BOOST_ASIO_NO_DEPRECATED)
# Boost 1.74 does not detect the coroutines of a current Clang.
target_compile_definitions(kvatlas_net PUBLIC BOOST_ASIO_HAS_CO_AWAIT)
