# Finds or installs a Python for the stable ABI. Source this file after scripts/setup.sh.

# Whether this interpreter can build for the stable ABI, which nanobind has from 3.12 on.
builds_stable_abi() {
  "$1" - 2>/dev/null <<'PYTHON'
import ensurepip, os, sys, sysconfig
assert sys.version_info >= (3, 12) and sys.implementation.name == "cpython"
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
assert os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
PYTHON
}

# Prints such an interpreter. Debian 12 and Ubuntu 22.04 have none to install, so it may come from conda-forge.
stable_abi_python() {
  local candidate fetched=${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas/python-3.12
  for candidate in /usr/bin/python3 python3.{12..19} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python3 \
    "$fetched/bin/python3"; do
    if builds_stable_abi "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  need_conda "$fetched" "python 3.12.* *_cpython" ||
    fail "cannot get Python 3.12; install it with its headers, or name an interpreter: ./run wheel PYTHON"
  echo "$fetched/bin/python3"
}
