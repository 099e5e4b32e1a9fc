# Runs the current SGLang without a GPU. Its own radix cache and publisher are compared with the router's predictions, and
# whole servers use the kvatlas storage back end. Arguments go to pytest. KVATLAS_SGLANG_PYTHON may name a Python that
# already has SGLang; it must be of the same version as the system's.

source tests/live/engines/setup.sh
need_engine sglang KVATLAS_SGLANG_PYTHON 1
need_packages iproute2
need_venv build/venv scripts/requirements.txt
build release kvatlas _core
PYTHONPATH=$PWD/tests/live/sglang:$PWD/tests/live/connector tests/live/isolated build/venv/bin/pytest -q --capture=sys --timeout 1200 \
  tests/live/engines/check_classes.py::test_sglang tests/live/sglang/check_store.py "$@"
