# Runs the connector in the current vLLM, on the CPU: under its scheduler with made-up kernels, and in its server with
# a small real model. Arguments go to pytest. KVATLAS_VLLM_PYTHON may name a Python that already has vLLM; it must be
# of the same version as the system's.

source tests/live/engines/setup.sh
need_engine vllm KVATLAS_VLLM_PYTHON
need_packages iproute2
need_venv build/venv scripts/requirements.txt
build release kvatlas _core
"$KVATLAS_VLLM_PYTHON" -m pip install -q pytest pytest-timeout
KVATLAS_TEST_MODEL=$("$KVATLAS_VLLM_PYTHON" tests/live/connector/fetch_model.py)
export KVATLAS_TEST_MODEL
source tests/live/connector/environment.sh
tests/live/isolated "$KVATLAS_VLLM_PYTHON" -m pytest -q --timeout 1800 -o 'python_files=check_*.py' tests/live/connector "$@"
