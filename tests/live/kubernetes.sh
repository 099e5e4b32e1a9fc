# Installs the chart against a real API server, whose pods run as processes on this machine. Arguments go to pytest.

source tests/live/kubernetes/setup.sh
tests/live/isolated build/venv/bin/pytest -q --timeout 600 tests/live/kubernetes/check_{chart,discovery}.py "$@"
