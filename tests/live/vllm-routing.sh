# Checks ranks, aliases and adapters through the proxy, against two real data-parallel vLLM servers on the CPU.
# Arguments go to pytest.

source tests/live/routing/setup.sh
isolated_pytest tests/live/routing/check_routing.py "$@"
