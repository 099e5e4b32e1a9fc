# Compares predictions with the cached_tokens of a real vLLM server. The arguments are a command that starts one when
# given three more: HTTP_PORT EVENT_PORT REPLAY_PORT. It must use those ports on 127.0.0.1, dial the event port, and
# have prefix caching, --enable-prompt-tokens-details, VLLM_SERVER_DEV_MODE=1 and a cache of a few hundred blocks.

(($#)) || fail "usage: ./run check vllm-server COMMAND [ARGUMENT...]"
source tests/live/engines/setup.sh
KVATLAS_VLLM_COMMAND=$(printf '%q ' "$@") run_check check_vllm_server.py
