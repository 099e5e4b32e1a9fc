# Shared by the live checks of engines. With KVATLAS_RECORD=1 a check rewrites its recordings in tests/data/engines/.

# need_engine NAME VARIABLE: sets VARIABLE, unless it is set, to a Python with the packages in NAME.txt.
need_engine() {
  [[ -z ${!2:-} ]] || return 0
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas/live-$1
  PIP_NO_DEPS=${3:-0} need_venv "$folder" "tests/live/engines/$1.txt"
  export "$2=$folder/bin/python"
}

# run_check [--isolated] FILE: --isolated is for peers that listen on every address.
run_check() {
  local prefix=()
  need_venv build/venv scripts/requirements.txt
  build release kvatlas
  if [[ $1 == --isolated ]]; then
    need_packages iproute2
    prefix=(tests/live/isolated)
    shift
  fi
  "${prefix[@]}" build/venv/bin/pytest -q --capture=sys --timeout 1200 "tests/live/engines/$1"
}
