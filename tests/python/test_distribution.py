"""The package as a whole: its stubs, its program and its examples."""

import os
import subprocess
import sys
from pathlib import Path

import kvatlas
from harness import ROOT

STUB = ROOT / "python" / "kvatlas" / "_core.pyi"


def python(*arguments, env, stdin=None):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | env, input=stdin, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_stub_is_what_the_module_declares(python_env, tmp_path):
    generated = tmp_path / STUB.name
    python("-m", "nanobind.stubgen", "-q", "--include-private", "-m", "kvatlas._core", "-o", generated, env=python_env)
    text = generated.read_text()
    for step in (["format"], ["check", "--fix-only"], ["format"]):
        text = python("-m", "ruff", *step, "-q", "--stdin-filename", STUB, env={}, stdin=text)
    generated.write_text(text)
    assert STUB.read_text() == text, f"the bindings have changed: cp {generated} {STUB}"


def test_the_import_needs_no_other_package(python_env):
    code = "import sys; before = set(sys.modules); import kvatlas; print(*set(sys.modules) - before)"
    imported = {name.split(".")[0] for name in python("-c", code, env=python_env).split()}
    assert imported - sys.stdlib_module_names == {"kvatlas"}
    assert (Path(kvatlas.__file__).parent / "py.typed").exists()


def test_the_package_holds_the_program(python_env):
    assert kvatlas.__version__ in python("-m", "kvatlas", "--version", env=python_env)


def test_the_engine_example_reloads_an_evicted_prompt(python_env):
    lines = python(ROOT / "examples" / "python" / "engine.py", env=python_env).splitlines()
    assert "device=80, host=80" in lines[0] and "device=0, host=80" in lines[1]
    assert lines[2] == "sent again, 80 tokens are cached, and 5 blocks come from host memory"


def test_the_publishing_example_finds_its_blocks(python_env, stage):
    output = python(ROOT / "examples" / "python" / "publish.py", stage.nats().url, env=python_env)
    assert output == "[Match(worker='worker-1', dp_rank=0, device=48, host=48, disk=48)]\n"


def test_a_process_exits_cleanly_with_everything_still_open(python_env, tmp_path):
    code = """if True:
        import sys, threading, kvatlas, numpy
        cache = kvatlas.KvCache.from_tensors([numpy.ones((512, 65536), "u1")], blocks=512)
        tiers = kvatlas.TierOptions(host_blocks=512, disk_blocks=512, disk_dir=sys.argv[1], model="m")
        manager = kvatlas.BlockManager(kvatlas.Worker(cache, tiers), block_size=1, disk_filter=False)
        blocks = manager.allocate(kvatlas.Tier.DEVICE, 512)
        threading.Thread(target=manager.allocate, args=(kvatlas.Tier.DEVICE, 1), daemon=True).start()
        manager.register(blocks, range(512))
        print("leaving")
    """
    assert python("-c", code, tmp_path, env=python_env) == "leaving\n"
