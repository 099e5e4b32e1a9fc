# Fetches blocks with NVIDIA's own NIXL package, over UCX's TCP and over its shared memory. Then it runs the benchmark
# of fetches, beside a bare socket and NIXL.

source tests/live/engines/setup.sh
need_engine nixl KVATLAS_NIXL_PYTHON 1
need_packages iproute2
build release test_blockmgr bench_peers
KVATLAS_NIXL_LIBRARY=$(find "${KVATLAS_NIXL_PYTHON%/bin/python}" -name libnixl_capi.so)
export KVATLAS_NIXL_LIBRARY UCX_NET_DEVICES=lo
for transports in tcp sm,tcp; do
  say "UCX_TLS=$transports"
  UCX_TLS=$transports KVATLAS_LOG=off tests/live/isolated build/tests/test_blockmgr '[nixl]'
done
UCX_TLS=tcp tests/live/isolated build/bin/bench_peers
