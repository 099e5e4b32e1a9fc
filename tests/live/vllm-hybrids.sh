# Compares predictions with the hits of vLLM's own scheduler, cache manager and offloading connector, for models with
# sliding-window and Mamba layers. It needs no GPU. Arguments go to pytest.

source tests/live/routing/setup.sh
isolated_pytest --capture=sys tests/live/engines/check_hybrids.py "$@"
