"""`cmake --install`, used the way that another project would."""

import os
import subprocess

import pytest
from harness import BUILD, ROOT, eventually, sanitizer


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.timeout(600)
def test_an_outside_engine_builds_on_the_moved_package_and_is_found_by_the_router(stage, tmp_path):
    if sanitizer():
        pytest.skip("a sanitizer build is not installed")
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "prefix")
    assert run(prefix / "bin" / "kvatlas", "--version")
    for path in (prefix / "lib" / "cmake").rglob("*.cmake"):
        assert str(ROOT) not in path.read_text()

    build = tmp_path / "build"
    run("cmake", "-S", ROOT / "examples" / "engine", "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    assert run(build / "example_engine").splitlines() == [
        "prompt 0: 0 of 81 tokens cached, 0 blocks from host memory",
        "prompt 1000: 0 of 81 tokens cached, 0 blocks from host memory",
        "prompt 0: 80 of 81 tokens cached, 5 blocks from host memory",
    ]

    nats = stage.nats()
    router = stage.serve("--nats", nats.url)
    env = os.environ | {"KVATLAS_NATS": nats.url, "KVATLAS_MODEL": "m", "KVATLAS_WORKER": "toy"}

    def tiers():
        reply = router.post("/query", {"model_name": "m", "token_ids": list(range(1000, 1080))}).json
        return [(found["gpu"], found["cpu"]) for found in reply.get("instances", {}).values()]

    with subprocess.Popen([build / "example_engine"], stdin=subprocess.PIPE, env=env) as engine:
        eventually(lambda: tiers() == [(0, 80)])
    assert engine.returncode == 0
