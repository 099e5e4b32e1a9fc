# Drives the TensorRT-LLM connector as that engine's executor does, on tensors in its layout, which are on a GPU if there is
# one. TensorRT-LLM itself does not run. Arguments go to pytest. KVATLAS_TORCH_PYTHON may name a Python that already has
# PyTorch; it must be of the same version as the system's. KVATLAS_OFFLINE is as in vllm-gpu.sh.

if [[ -z ${KVATLAS_OFFLINE:-} ]]; then
  source tests/live/engines/setup.sh
  need_engine torch KVATLAS_TORCH_PYTHON
  if command -v nvidia-smi >/dev/null; then need_cuda; fi
  need_venv build/venv scripts/requirements.txt
  build release kvatlas _core
fi
PYTHONPATH=$PWD/build/python${PYTHONPATH:+:$PYTHONPATH} "$KVATLAS_TORCH_PYTHON" -m pytest -q --timeout 600 \
  tests/live/trtllm/check_connector.py "$@"
