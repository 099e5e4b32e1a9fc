kvatlas_module(base fmt::fmt Threads::Threads spdlog::spdlog PkgConfig::zstd ZLIB::ZLIB)
