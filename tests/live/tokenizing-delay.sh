# Measures the delay that the proxy adds to a turn of a 100,000-token chat, with a real vLLM as its tokenizer.

source tests/live/tokenizing/setup.sh
with_vllm tests/live/tokenizing/delay.py "$@"
