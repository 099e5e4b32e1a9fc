# Checks ranks, aliases and adapters through the proxy, against two real data-parallel vLLM servers on the CPU.
# Arguments go to pytest. KVATLAS_VLLM_PYTHON may name a Python that already has vLLM 0.36, and KVATLAS_BUILD a folder
# that already has bin/kvatlas.

source tests/live/engines/setup.sh
need_engine vllm-routing KVATLAS_VLLM_PYTHON
need_packages iproute2
need_venv build/venv scripts/requirements.txt
[[ -n ${KVATLAS_BUILD:-} ]] || build release kvatlas
source tests/live/connector/environment.sh
# PyTorch's store and vLLM's event sockets listen on every address.
unshare --map-root-user --net sh -c 'PATH=$PATH:/usr/sbin; ip link set lo up && exec "$@"' - \
  build/venv/bin/pytest -q --timeout 1200 tests/live/routing/check_routing.py "$@"
