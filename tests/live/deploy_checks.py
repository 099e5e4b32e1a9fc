"""Validates the deployment files, and starts the real programs with the settings in them, moved to loopback."""

import configparser
import json
import re
import shlex
import subprocess

import kubernetes_validate
import pytest
import yaml
from fake_engine import A, FakeEngine, stored
from harness import KVATLAS, NATS_SERVER, ROOT, eventually, free_port

DEPLOY = ROOT / "deploy"
MODEL = "Qwen/Qwen3-0.6B"
TOKEN = {"Authorization": "Bearer secret"}


@pytest.fixture
def ports():
    return {port: free_port() for port in (4222, 5557, 5657, 8000, 8090)}


def on_loopback(text, ports):
    text = re.sub(r"0\.0\.0\.0|\[::\]|kvatlas-nats", "127.0.0.1", text)
    return re.sub(r"\b\d{4}\b", lambda number: str(ports.get(int(number[0]), number[0])), text)


def manifests():
    folder = DEPLOY / "kubernetes"
    names = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    return [document for name in names for document in yaml.safe_load_all((folder / name).read_text())]


def check_that_events_reach(router, engine):
    try:
        engine.await_subscriber().send(stored([1], A))
        query = {"model_name": MODEL, "token_ids": A}
        eventually(lambda: list(router.post("/query", query).json.get("scores", {}).values()) == [{"0": 4}])
    finally:
        engine.stop()


@pytest.mark.parametrize("manifest", manifests(), ids=lambda found: f"{found['kind']}-{found['metadata']['name']}")
def test_a_manifest_fits_the_schema(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)


@pytest.mark.parametrize(("pod_ip", "host"), [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]")])
def test_the_pods_commands_work_together(stage, ports, tmp_path, pod_ip, host):
    pods = [found["spec"]["template"]["spec"] for found in manifests() if found["kind"] == "Deployment"]
    containers = {found["name"]: found for pod in pods for found in pod["containers"] + pod.get("initContainers", [])}
    given = {"token": "secret", "nats-token": "other", "metadata.name": "vllm-0", "status.podIP": pod_ip}

    def start(program, name, port=None):
        sources = {variable["name"]: next(iter(variable["valueFrom"].values())) for variable in containers[name]["env"]}
        env = {variable: given[source.get("key") or source["fieldPath"]] for variable, source in sources.items()}
        words = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in containers[name]["args"]]
        words = [on_loopback(word, ports).replace("/state", str(tmp_path)) for word in words]
        return stage.start(program, *words, env=env, port=port)

    start(NATS_SERVER, "nats", ports[4222])
    router = start(KVATLAS, "router", ports[8090])
    start(KVATLAS, "relay")
    events = json.loads(on_loopback(containers["vllm"]["args"][-1], ports))
    check_that_events_reach(router, FakeEngine(dial=events["endpoint"], replay=False))
    assert [worker["url"] for worker in router.get("/workers", headers=TOKEN).json] == [f"http://{host}:{ports[8000]}"]
    for probe in ("readinessProbe", "livenessProbe"):
        path = containers["router"][probe]["httpGet"]["path"]
        eventually(lambda path=path: router.get(path).status == 200)
    assert router.get("/metrics").status == 200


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


def test_the_images_command_serves_and_its_packages_are_found(stage, ports):
    command = json.loads(on_loopback(re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1], ports))
    assert stage.start(KVATLAS, *command, port=ports[8090]).get("/health").status == 200
    packages = subprocess.check_output([ROOT / "scripts" / "runtime-packages.sh", KVATLAS], text=True).split()
    assert "libzmq5" in packages and not [name for name in packages if name.endswith("-dev")]
