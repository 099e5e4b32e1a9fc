kvatlas_module(blockmgr kvatlas::events kvatlas::transport kvatlas::gpu PkgConfig::prometheus)
