import os
import sys

import pytest
from harness import BUILD

# KVATLAS_TEST_INSTALLED=1 tests the installed wheel in place of the build's package.
if not os.environ.get("KVATLAS_TEST_INSTALLED"):
    if not any((BUILD / "python" / "kvatlas").glob("_core*.so")) and BUILD.name != "build":
        collect_ignore_glob = ["test_*.py"]  # sanitizer builds have no module, since Python itself is not built so
    sys.path.insert(0, str(BUILD / "python"))


@pytest.fixture
def python_env():
    """The environment in which another Python process finds the same package."""
    import kvatlas

    return {"PYTHONPATH": os.path.dirname(os.path.dirname(kvatlas.__file__))}
