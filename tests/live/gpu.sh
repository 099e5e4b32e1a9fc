# ./run check gpu: on a machine with an NVIDIA GPU, runs the transfer tests under compute-sanitizer, the Python tests
# with PyTorch, and the transfer benchmark against its targets, which are set for a Hopper GPU.
nvidia-smi -L >&2 || fail "this check needs an NVIDIA GPU and its driver"
command -v compute-sanitizer >/dev/null || fail "this check needs compute-sanitizer, of the CUDA toolkit, on PATH"
need_cuda
need_venv build/venv scripts/requirements.txt
need_venv build/gpu-venv tests/live/gpu-requirements.txt
build release kvatlas test_gpu _core

build/tests/test_gpu
compute-sanitizer --error-exitcode 1 build/tests/test_gpu '~[refusals]'
build/gpu-venv/bin/pytest -q tests/python/test_dlpack.py tests/python/test_blocks.py
build/bin/kvatlas bench transfer --json "$@" | build/venv/bin/python tests/live/transfer_targets.py
