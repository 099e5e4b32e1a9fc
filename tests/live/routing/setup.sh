# Shared by the checks that put the router in front of real vLLM servers on the CPU. KVATLAS_VLLM_PYTHON may name a
# Python that already has vLLM 0.36, and KVATLAS_BUILD a folder that already has bin/kvatlas.

source tests/live/engines/setup.sh
need_engine vllm KVATLAS_VLLM_PYTHON
need_packages iproute2
need_venv build/venv scripts/requirements.txt
[[ -n ${KVATLAS_BUILD:-} ]] || build release kvatlas
source tests/live/connector/environment.sh

isolated_pytest() { tests/live/isolated build/venv/bin/pytest -q --timeout 1200 "$@"; }
