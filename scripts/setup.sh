# Functions that install what a step needs and say what they install. Source this file from the repository's root.

say() { echo "run: $*" >&2; }

fail() {
  say "$*"
  exit 1
}

is_debian() { grep -qsx ID=debian /etc/os-release; }

# Installs those of the named Debian or Ubuntu packages that are missing.
need_packages() {
  if ! command -v apt-get >/dev/null; then
    say "this is not Debian or Ubuntu; install the equivalents of these yourself: $*"
    return
  fi
  local name missing=() root=()
  for name in "$@"; do
    [[ $(dpkg-query -W -f '${Status}' "$name" 2>/dev/null) == *"ok installed"* ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    root=(sudo)
  fi
  say "installing with apt-get: ${missing[*]}"
  "${root[@]}" apt-get -q -o DPkg::Lock::Timeout=300 update >&2
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -y -o DPkg::Lock::Timeout=300 \
    --no-install-recommends install "${missing[@]}" >&2
}

# need_venv FOLDER REQUIREMENTS: makes FOLDER a Python environment that satisfies the requirements file.
need_venv() {
  cmp -s "$2" "$1/requirements.txt" && return
  need_packages python3-venv python3-dev
  say "installing into $1 with pip: $(grep -v '^#' "$2" | xargs)"
  [[ -x $1/bin/pip ]] || /usr/bin/python3 -m venv "$1"
  "$1/bin/pip" install -q --disable-pip-version-check -r "$2" >&2
  cp "$2" "$1/requirements.txt"
}

# need_conda FOLDER SPEC...: makes FOLDER an environment with these packages from conda-forge.
need_conda() {
  local folder=$1
  shift
  [[ $(cat "$folder/specs.txt" 2>/dev/null) == "$*" ]] && return
  need_venv build/fetch-conda scripts/fetch-conda.txt
  say "installing into $folder from conda-forge: $*"
  rm -rf "$folder"
  build/fetch-conda/bin/python scripts/fetch_conda.py "$folder" "$@" >&2 && echo "$*" >"$folder/specs.txt"
}

# build PRESET TARGET...: configures the preset if need be and builds the targets.
build() {
  local preset=$1 folder=build werror=OFF
  shift
  [[ $preset == release ]] || folder=build-$preset
  [[ ${CI:-} != true ]] || werror=ON
  # shellcheck disable=SC2046
  need_packages $(<scripts/packages.txt)
  if [[ ! -f $folder/build.ninja ]] || ! grep -qx "KVATLAS_WERROR:BOOL=$werror" "$folder/CMakeCache.txt"; then
    cmake --preset "$preset" -DKVATLAS_WERROR=$werror >&2
  fi
  # A toolkit that need_cuda has found joins a build folder that was made without one.
  if [[ -n ${CUDACXX:-} ]] && ! grep -q "^KVATLAS_NVCC:.*=$CUDACXX\$" "$folder/CMakeCache.txt"; then
    cmake -B "$folder" -DKVATLAS_NVCC="$CUDACXX" >&2
  fi
  cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@" >&2
}
