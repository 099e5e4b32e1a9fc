# Starts and restarts the router in front of two real vLLM servers on the CPU, which are already warm and busy.
# Arguments go to pytest.

source tests/live/routing/setup.sh
isolated_pytest -rP --show-capture=stdout tests/live/routing/check_warm_caches.py "$@"
