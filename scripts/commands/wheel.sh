# ./run wheel [PYTHON]: leaves a self-contained wheel in dist/, by default for the distribution's own Python.

# shellcheck disable=SC2046
need_packages $(<scripts/packages.txt) python3-venv python3-dev
need_cuda

python=$(cd "$caller" && "${1:-/usr/bin/python3}" -c 'import sys; print(sys.executable)')
tools=$root/build/wheel-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
[[ -x $tools/bin/pip ]] || "$python" -m venv "$tools"
need_venv "$tools" python/requirements.txt

# The same flags as `./run build` has, so that ccache reuses its objects.
werror=OFF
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
