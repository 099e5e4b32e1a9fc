# ./run check wheel: installs the wheel, and then the last commit through git, each into a new environment outside the
# checkout, and uses them there.
wheel=$root/$(./run wheel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

install_and_use() {
  /usr/bin/python3 -m venv "$1"
  "$1/bin/pip" install -q --disable-pip-version-check "$2"
  "$1/bin/kvatlas" demo
  "$1/bin/python" "$root/examples/python/engine.py"
  "$1/bin/python" -c 'import kvatlas; assert "built without" not in kvatlas.why_no_gpu()'
}

install_and_use from-wheel "$wheel"
package=$(from-wheel/bin/python -c 'import kvatlas; print(kvatlas.__path__[0])')
outside=$(ldd "$package"/_core*.so "$package/bin/kvatlas" | grep '=>' |
  grep -vE "=> $work/|lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\+\+)\.so" || true)
[[ -z $outside ]] || fail "the wheel needs libraries that it does not hold: $outside"
from-wheel/bin/pip install -q --disable-pip-version-check -r "$root/scripts/requirements.txt"
KVATLAS_TEST_INSTALLED=1 KVATLAS_BUILD=$package from-wheel/bin/pytest -q "$root/tests/python"

install_and_use from-git "git+file://$root"
say "both installations work"
