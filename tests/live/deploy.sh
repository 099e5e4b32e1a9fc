# ./run check deploy: checks the files in deploy/ as far as that can be done without Docker, systemd or a cluster.
need_packages systemd binutils
need_venv build/deploy-venv tests/live/deploy-requirements.txt
build release kvatlas
build/deploy-venv/bin/pytest -q tests/live/deploy_checks.py
