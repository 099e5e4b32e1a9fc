# ./run check vllm-gpu [PART...]: runs the connector in whole vLLM servers on an NVIDIA GPU. The parts are llama, window,
# mamba, fleet, tensors, timing and fetch. By default all run but fetch, which needs the GPU to itself. Each
# leaves its log in build/vllm-gpu/.
#
# KVATLAS_VLLM_PYTHON may name a Python that already has vLLM; it must be of the same version as the system's. On a machine
# without a network, set KVATLAS_OFFLINE=1 and bring that Python, pytest, nats-server, and the build in build/.

nvidia-smi -L >&2 || fail "this check needs an NVIDIA GPU and its driver"
isolated=()
if [[ -z ${KVATLAS_OFFLINE:-} ]]; then
  source tests/live/engines/setup.sh
  need_engine vllm KVATLAS_VLLM_PYTHON
  need_packages iproute2
  need_cuda
  need_venv build/venv scripts/requirements.txt
  build release kvatlas _core
  "$KVATLAS_VLLM_PYTHON" -m pip install -q pytest pytest-timeout
  isolated=(tests/live/isolated)
fi

export PYTHONPATH=$PWD/build/python:$PWD/tests/e2e:$PWD/tests/live/connector${PYTHONPATH:+:$PYTHONPATH}
export KVATLAS_TEST_GPU=1 HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 VLLM_SERVER_DEV_MODE=1 PYTHONUNBUFFERED=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
logs=build/vllm-gpu
mkdir -p $logs

# The parts start together, since starting vLLM is most of the work. The timing waits until the others drop their lock.
run_part() {
  local test=(flock --shared --close "$logs/lock" "$KVATLAS_VLLM_PYTHON" -m pytest -q -rP --tb=short --timeout 1800)
  case $1 in
    llama | window | mamba) "${isolated[@]}" "${test[@]}" tests/live/connector/check_models.py -k "$1" ;;
    fleet | fetch) "${isolated[@]}" "${test[@]}" "tests/live/vllm_gpu/check_$1.py" ;;
    tensors) "${test[@]}" tests/python/test_offload_tensors.py ;;
    timing) "${isolated[@]}" "$KVATLAS_VLLM_PYTHON" tests/live/vllm_gpu/timing.py $logs/lock ;;
    *) fail "there is no part $1" ;;
  esac
}

(($#)) || set -- llama window mamba fleet tensors timing
declare -A running
for part in "$@"; do
  run_part "$part" >"$logs/$part.log" 2>&1 &
  running[$part]=$!
done
failed=()
for part in "$@"; do
  wait "${running[$part]}" || failed+=("$part")
  cat "$logs/$part.log"
done
((${#failed[@]} == 0)) || fail "these parts failed: ${failed[*]}"
