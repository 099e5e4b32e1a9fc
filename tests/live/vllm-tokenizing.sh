# Checks the tokens of long chats in each API, and of chats with images, against a real vLLM on the CPU.
# Arguments go to pytest.

source tests/live/tokenizing/setup.sh
with_vllm -m pytest -q -rPf --timeout 1800 tests/live/tokenizing/check_vllm.py "$@"
