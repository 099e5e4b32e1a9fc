# Shared by the checks of tokenizing. KVATLAS_BUILD may name a folder that already has bin/kvatlas.
source tests/live/engines/setup.sh
need_engine tokenizing KVATLAS_TOKENIZING_PYTHON
# These are installed only for their files: Qwen's vocabulary, and the chat templates of many models.
need_engine templates KVATLAS_TEMPLATES_PYTHON 1
[[ -n ${KVATLAS_BUILD:-} ]] || build release kvatlas

# with_vllm ARGUMENT...: runs Python where it can start vLLM.
# KVATLAS_VLLM_PYTHON may name a Python that already has vLLM 0.36.
with_vllm() {
  need_engine vllm KVATLAS_VLLM_PYTHON
  need_packages iproute2
  source tests/live/connector/environment.sh
  PYTHONPATH=$PYTHONPATH:$PWD/tests/e2e tests/live/isolated "$KVATLAS_TOKENIZING_PYTHON" "$@"
}
