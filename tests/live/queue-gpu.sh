# ./run check queue-gpu [--agent-trace FILE]: on a machine with an NVIDIA GPU of 80 GB, shows that real vLLM servers
# collapse under too many agents, and that the queue cures it. With --mock it rehearses on mock engines.
source tests/live/engines/setup.sh
if [[ " $* " != *" --mock "* ]]; then
  nvidia-smi -L >&2 || fail "this check needs an NVIDIA GPU and its driver; --mock rehearses it without one"
  need_engine vllm KVATLAS_VLLM_PYTHON
fi
need_packages python3 zstd iproute2
need_venv "${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas/proxy-peers" tools/bench/proxy/requirements.txt
build release kvatlas

cd "$caller"
PYTHONPATH=$root/tools/bench "$root/tests/live/isolated" /usr/bin/python3 "$root/tests/live/queue_gpu.py" "$@"
