# Compares predictions with the hits of the current SGLang's own radix cache and publisher. It needs no GPU.
# KVATLAS_SGLANG_PYTHON may name a Python that already has SGLang.

source tests/live/engines/setup.sh
need_engine sglang KVATLAS_SGLANG_PYTHON
run_check check_classes.py::test_sglang
