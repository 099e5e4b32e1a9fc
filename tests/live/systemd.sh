# Checks the units in deploy/systemd/ as far as that can be done without systemd running.
need_packages systemd
need_venv build/venv scripts/requirements.txt
build release kvatlas
build/venv/bin/pytest -q tests/live/systemd_checks.py
