# ./run check wheel: installs each wheel, and then the last commit through git, into a new environment outside the
# checkout, and uses them there.
wheels=$(./run wheel)
[[ $wheels == *-cp312-abi3-* ]] || fail "there is no wheel for Python 3.12 and later among: $wheels"
source scripts/python.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

install_and_use() {
  "${3:-/usr/bin/python3}" -m venv "$1"
  "$1/bin/pip" install -q --disable-pip-version-check "$2"
  "$1/bin/kvatlas" demo
  "$1/bin/python" "$root/examples/python/engine.py"
  "$1/bin/python" -c 'import kvatlas; assert "built without" not in kvatlas.why_no_gpu()'
}

for wheel in $wheels; do
  python=/usr/bin/python3
  [[ $wheel != *-abi3-* ]] || python=$(cd "$root" && stable_abi_python)
  rm -rf from-wheel
  install_and_use from-wheel "$root/$wheel" "$python"
  package=$(from-wheel/bin/python -c 'import kvatlas; print(kvatlas.__path__[0])')
  outside=$(ldd "$package"/_core*.so "$package/bin/kvatlas" | grep '=>' |
    grep -vE "=> $work/|lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\+\+)\.so" || true)
  [[ -z $outside ]] || fail "$wheel needs libraries that it does not hold: $outside"
  from-wheel/bin/pip install -q --disable-pip-version-check -r "$root/scripts/requirements.txt"
  KVATLAS_TEST_INSTALLED=1 KVATLAS_BUILD=$package from-wheel/bin/pytest -q "$root/tests/python"
done

install_and_use from-git "git+file://$root"
say "every installation works"
