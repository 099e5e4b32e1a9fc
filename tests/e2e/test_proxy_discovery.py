"""Workers found through a name. The router runs in a mount namespace, with a hosts file of the test's."""

import subprocess

import pytest
from harness import KVATLAS, eventually, free_port

ISOLATED = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
MOUNT = 'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@"'


def test_workers_follow_the_addresses_of_a_name(stage, tmp_path):
    hosts, sources = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    hosts.write_text("")
    sources.write_text("hosts: files\n")
    isolated = [*ISOLATED, MOUNT, "-", hosts, sources]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")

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
