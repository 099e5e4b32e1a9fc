# ./run check one-bad-worker [FAULT...]: one worker of eight fails in each way, under steady traffic.
need_venv build/venv scripts/requirements.txt
build release kvatlas
PYTHONPATH=tests/e2e build/venv/bin/python tests/live/one_bad_worker.py "$@"
