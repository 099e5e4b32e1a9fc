# Replaces every worker of a fleet under load. The argument is the fleet's size, by default 200.

build release kvatlas
need_venv build/venv scripts/requirements.txt
PYTHONPATH=tests/e2e build/venv/bin/python tests/live/rollout.py "${1:-200}"
