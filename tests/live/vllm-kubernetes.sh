# Has the chart run real vLLM servers on the CPU, behind the proxy and behind Envoy, and replaces them under load.
# Arguments go to pytest.

source tests/live/kubernetes/setup.sh
source tests/live/routing/setup.sh
isolated_pytest -o pythonpath="tests/e2e tools/bench tests/live/routing" tests/live/kubernetes/check_vllm.py "$@"
