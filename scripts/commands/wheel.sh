# ./run wheel [PYTHON]: leaves self-contained wheels in dist/, and prints their paths. By default it makes one for Python
# 3.12 and later, and then one for the distribution's own Python if that is older.

# shellcheck disable=SC2046
need_packages $(<scripts/packages.txt) python3-venv python3-dev
need_cuda
source scripts/python.sh

make_wheel() {
  local python tools wheel werror=OFF
  python=$(cd "$caller" && "$1" -c 'import sys; print(sys.executable)')
  tools=$root/build/wheel-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
  # An environment whose interpreter has gone is made anew.
  [[ -x $tools/bin/pip && -x $tools/bin/python ]] || "$python" -m venv --clear "$tools"
  need_venv "$tools" python/requirements.txt

  # The same flags as `./run build` has, so that ccache reuses its objects.
  [[ ${CI:-} != true ]] || werror=ON
  rm -rf "$tools/plain" "$tools/repaired"
  CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} "$tools/bin/pip" wheel --verbose \
    --disable-pip-version-check --no-build-isolation --no-deps --wheel-dir "$tools/plain" \
    --config-settings=cmake.define.KVATLAS_WERROR=$werror . >&2

  # Copies in every shared library that a Linux system need not have, under names that cannot clash with others'.
  PATH=$tools/bin:$PATH "$tools/bin/auditwheel" repair --wheel-dir "$tools/repaired" "$tools"/plain/*.whl >&2
  mkdir -p dist
  for wheel in "$tools"/repaired/*.whl; do
    mv "$wheel" dist/
    echo "dist/${wheel##*/}"
  done
}

if (($#)); then
  make_wheel "$1"
else
  recent=$(stable_abi_python)
  make_wheel "$recent"
  if /usr/bin/python3 -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 12))'; then
    make_wheel /usr/bin/python3
  fi
fi
