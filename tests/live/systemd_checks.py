"""Validates the systemd units, and starts the real programs with the settings in them, on other ports."""

import configparser
import re
import shlex
import subprocess

import pytest
from fake_engine import A, FakeEngine, stored
from harness import KVATLAS, NATS_SERVER, ROOT, eventually, free_port

DEPLOY = ROOT / "deploy"
MODEL = "Qwen/Qwen3-0.6B"


@pytest.fixture
def ports():
    return {port: free_port() for port in (4222, 5557, 5657, 8000, 8090)}


def on_loopback(text, ports):
    return re.sub(r"\b\d{4}\b", lambda number: str(ports.get(int(number[0]), number[0])), text)


def check_that_events_reach(router, engine):
    try:
        engine.await_subscriber().send(stored([1], A))
        query = {"model_name": MODEL, "token_ids": A}
        eventually(lambda: list(router.post("/query", query).json.get("scores", {}).values()) == [{"0": 4}])
    finally:
        engine.stop()


@pytest.mark.parametrize("name", ["kvatlas.service", "kvatlas-relay@.service"])
def test_systemd_accepts_a_unit(name, tmp_path):
    unit = tmp_path / name.replace("@", "@gpu0")
    unit.write_text((DEPLOY / "systemd" / name).read_text().replace("/usr/local/bin/kvatlas", KVATLAS))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


def test_the_units_commands_work_together(stage, ports, tmp_path):
    def start(name, env_file, port=None):
        unit = configparser.ConfigParser(interpolation=None)
        text = (DEPLOY / "systemd" / name).read_text()
        unit.read_string(text.replace("%i", "gpu0").replace("%H", "host").replace("%S", str(tmp_path)))
        service = unit["Service"]
        (tmp_path / service.get("StateDirectory", "")).mkdir(exist_ok=True)
        lines = [service.get("Environment", ""), *on_loopback(env_file.read_text(), ports).splitlines()]
        env = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
        return stage.start(KVATLAS, *shlex.split(service["ExecStart"])[1:], env=env, port=port)

    # vLLM connects to an endpoint without a *, as the manual's is.
    manual = (ROOT / "docs/engines/vllm.md").read_text().split("## With the relay")[1]
    engine = FakeEngine(dial=on_loopback(re.search(r'"endpoint": "([^*"]+)"', manual)[1], ports))
    ports[5657] = engine.replay_endpoint.split(":")[-1]
    stage.start(NATS_SERVER, "-a", "127.0.0.1", "-p", ports[4222], port=ports[4222])
    router = start("kvatlas.service", DEPLOY / "systemd" / "serve.env", ports[8090])
    relay = start("kvatlas-relay@.service", DEPLOY / "systemd" / "relay.env")
    check_that_events_reach(router, engine)
    assert (relay.stop(), router.stop()) == (0, 0)
