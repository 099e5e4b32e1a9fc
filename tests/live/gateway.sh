# Puts a real Envoy in front of the endpoint picker and four mock workers. Arguments go to pytest.

need_packages openssl
need_venv "${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas/envoy" tools/bench/picker/requirements.txt
need_venv build/venv scripts/requirements.txt
[[ -n ${KVATLAS_BUILD:-} ]] || build release kvatlas
build/venv/bin/pytest -q tests/live/gateway/check_envoy.py "$@"
