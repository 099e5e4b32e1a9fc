# The official openai client holds streamed chats through the proxy with two real vLLM servers. The arguments are a
# command that starts one, as for `./run check vllm-server`; its model needs a chat template.

(($#)) || fail "usage: ./run check openai COMMAND [ARGUMENT...]"
venv=${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas/live-openai
need_venv "$venv" tests/live/proxy/requirements.txt
build release kvatlas
KVATLAS_VLLM_COMMAND=$(printf '%q ' "$@") "$venv/bin/pytest" -q -s --show-capture=no --timeout 1500 \
  tests/live/proxy/check_openai.py
