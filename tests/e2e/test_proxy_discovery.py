"""Workers found through a name. The router runs in a mount namespace, with a hosts file of the test's."""

import subprocess

import pytest
from harness import KVATLAS, eventually, free_port

ISOLATED = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
MOUNT = 'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@"'


@pytest.fixture
def hosts(tmp_path):
    path = tmp_path / "hosts"
    path.write_text("")
    return path


@pytest.fixture
def isolated(hosts, tmp_path):
    """The start of a command that resolves names by `hosts` alone."""
    sources = tmp_path / "nsswitch.conf"
    sources.write_text("hosts: files\n")
    command = [*ISOLATED, MOUNT, "-", hosts, sources]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    return command


def test_a_replica_is_not_ready_before_a_slow_name_service_has_answered(stage, hosts, isolated):
    hosts.write_text("127.0.0.9 other.test\n" * 2_000_000 + "127.0.0.2 engines.test\n")
    port = free_port()
    flags = ["--discover", f"http://engines.test:{free_port()}", "--model", "m", "--listen", f"127.0.0.1:{port}"]
    router = stage.start(*isolated, KVATLAS, "serve", *flags, port=port)
    eventually(lambda: router.get("/ready").status == 200)
    assert len(router.get("/workers").json) == 1


def test_workers_follow_the_addresses_of_a_name(stage, hosts, isolated):
    port, own_port = free_port(), free_port()
    engines = {}
    for address in ("127.0.0.2", "127.0.0.3"):
        flags = ["--listen", f"{address}:{port}", "--worker", address, "--model", "m", "--no-delay"]
        engines[address] = stage.start(KVATLAS, "mock-engine", *flags)
    eventually(lambda: all("serves model" in engine.log for engine in engines.values()))
    flags = ["--discover", f"http://engines.test:{port}", "--discover-interval", "50ms", "--model", "m"]
    flags += ["--listen", f"127.0.0.1:{own_port}", "--policy", "round-robin"]
    router = stage.start(*isolated, KVATLAS, "serve", *flags, port=own_port, env={"RESOLV_MULTI": "on"})

    def served_by():
        replies = [router.post("/v1/completions", {"model": "m", "prompt": "a"}) for _ in range(4)]
        return {reply.headers["x-kvatlas-worker"] or reply.status for reply in replies}

    for addresses in (["127.0.0.2"], ["127.0.0.2", "127.0.0.3"], ["127.0.0.3"], []):
        hosts.write_text("".join(f"{address} engines.test\n" for address in addresses))
        expected = {f"{address}:{port}" for address in addresses}
        eventually(lambda expected=expected: served_by() == (expected or {503}))
        assert len(router.get("/workers").json) == len(addresses)
    eventually(lambda: "discovery_failed" in [problem["code"] for problem in router.get("/status").json["problems"]])
    assert router.stop() == 0
