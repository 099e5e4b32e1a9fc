# Compares predictions with the hits of the current vLLM's own cache manager and publisher. It needs no GPU.
# KVATLAS_VLLM_PYTHON may name a Python that already has vLLM.

source tests/live/engines/setup.sh
need_engine vllm KVATLAS_VLLM_PYTHON
run_check check_classes.py::test_vllm
