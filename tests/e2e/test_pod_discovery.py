"""Workers that are found by watching pods."""

import pytest
from fake_engine import A, stored
from fake_kubernetes import POOLS, FakeKubernetes, pod, pool
from harness import KVATLAS, eventually, free_port, kvatlas
from service_api import await_exact, choosable, complete, scores, warnings, workers

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}


@pytest.fixture
def api(tmp_path):
    server = FakeKubernetes(tmp_path)
    yield server
    server.close()


@pytest.fixture
def serve(stage, api):
    return lambda *flags: stage.serve("--model", "m", "--service-account-dir", api.account, *flags, env=api.env)


@pytest.fixture
def port(fake):
    """A port of 127.0.0.1 at which health checks pass."""
    return fake(None).server_port


@pytest.fixture
def router(serve, api, port):
    for name in "abcde":
        api.put(pod(name, "127.0.0.1"))
    started = serve("--discover-pods", "app=a", "--discover-ports", port)
    await_workers(started, "abcde")
    eventually(lambda: api.watches)
    return started


def await_workers(router, names):
    eventually(lambda: set(workers(router)) == set(names))


def terminating(found):
    found["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return found


def failure(router):
    return warnings(router).get("discovery_failed", {}).get("cause", "")


def test_a_pod_joins_when_ready_and_keeps_its_blocks_until_it_is_deleted(serve, api, port, engines):
    engine = engines()
    events_port = engine.endpoint.rpartition(":")[2]
    router = serve("--discover-pods", "app=a", "--discover-ports", port, "--discover-events-port", events_port)
    api.put(pod("pending", ready=False))
    api.put(pod("stranger", "127.0.0.1", labels={"app": "b"}))
    api.put(pod("w", "127.0.0.1", ready=False))
    eventually(lambda: router.get("/ready").status == 200 and "none is ready" in failure(router))
    assert workers(router) == {}

    api.put(pod("w", "127.0.0.1"))
    engine.await_subscriber().send(stored([1], A))
    eventually(lambda: scores(router, A) == {"w": 4})
    assert choosable(router) == {"w"} and not failure(router)

    api.put(pod("w", "127.0.0.1", ready=False))
    eventually(lambda: "not_ready" in warnings(router))
    assert b"in a pod that is not ready" in router.post("/v1/completions", {"model": "m", "prompt": A}).body
    api.put(pod("w", "127.0.0.1"))
    eventually(lambda: choosable(router) == {"w"})

    api.put(terminating(pod("w", "127.0.0.1")))
    eventually(lambda: "terminating" in kvatlas("status", "--url", router.url).stdout)
    assert not choosable(router) and scores(router, A) == {"w": 4}
    api.delete("w")
    await_workers(router, [])
    assert router.stop() == 0


def test_a_terminating_pod_is_not_asked_whether_it_sleeps_and_raises_no_warning(serve, api, fake):
    worker = fake(None)
    api.put(pod("w", "127.0.0.1"))
    flags = ["--discover-ports", worker.server_port, "--discover-events-port", free_port(), "--health-interval", "20ms"]
    router = serve("--discover-pods", "app=a", *flags)
    eventually(lambda: worker.got("/is_sleeping") and "not_connected" in warnings(router))
    api.put(terminating(pod("w", "127.0.0.1")))
    eventually(lambda: not warnings(router))
    checks = len(worker.got("/health"))
    eventually(lambda: len(worker.got("/health")) > checks + 2)
    worker.received.clear()
    eventually(lambda: len(worker.got("/health")) > 2)
    assert not worker.got("/is_sleeping")


def test_a_publisher_is_its_pod_and_hands_its_conversations_over_when_that_terminates(stage, serve, api):
    broker, port, hosts = stage.nats(), free_port(), {"a": "127.0.0.2", "b": "127.0.0.3"}
    router = serve("--nats", broker.url, "--discover-pods", "app=a", "--discover-ports", port)
    for name, host in hosts.items():
        flags = ["--listen", f"{host}:{port}", "--worker", name, "--model", "m", "--nats", broker.url, "--no-delay"]
        flags += ["--peer-listen", f"{host}:0", "--host-cache-tokens", 1 << 16]
        stage.start(KVATLAS, "mock-engine", *flags, port=port, host=host, env={"KVATLAS_FLEET_KEY": "k" * 32})
        api.put(pod(name, host))
    await_exact(router, *hosts)

    prompt = list(range(2049))
    home = complete(router, prompt, headers={"x-kvatlas-flush": "1"}).headers["x-kvatlas-worker"]
    api.put(terminating(pod(home, hosts[home])))
    eventually(lambda: set(scores(router, prompt)) == set(hosts))
    reply = complete(router, prompt)
    assert reply.headers["x-kvatlas-worker"] != home
    assert reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 2048


def test_a_pod_that_has_ended_leaves_and_a_namesake_starts_afresh(router, api):
    api.put(pod("a", "127.0.0.1", ready=False, phase="Failed"))
    await_workers(router, "bcde")
    router.post("/drain", {"instance_id": "b"})
    api.put(pod("b", "127.0.0.1", uid="another"))
    eventually(lambda: choosable(router) == set("bcde"))


def test_a_watch_goes_on_where_it_ended_and_lists_again_once_it_has_expired(router, api):
    api.version = 100
    api.end_watches({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "100"}}})
    ((_, query, _),) = eventually(lambda: api.watches)
    assert (query["resourceVersion"], api.lists) == ("100", 1)

    api.delete("a", event=None)
    api.put(pod("f", "127.0.0.1"), event=None)
    api.end_watches(EXPIRED)
    await_workers(router, "bcdef")
    assert router.log.count("unregistered") == 1 and "discovery_failed" not in router.log


@pytest.mark.parametrize("refusal", [403, 500])
def test_the_workers_stay_while_the_server_refuses(router, api, refusal):
    api.refusal = refusal
    api.end_watches(b"this is not JSON\n")
    eventually(lambda: f"refused with {refusal}" in failure(router))
    api.delete("a")
    assert choosable(router) == set("abcde") and router.get("/ready").status == 200
    api.refusal = None
    await_workers(router, "bcde")
    eventually(lambda: not failure(router))


def test_a_rotated_token_is_used(router, api):
    api.token = "second"
    api.end_watches()
    eventually(lambda: "401" in failure(router))
    (api.account / "token").write_text("second\n")
    api.put(pod("f", "127.0.0.1"))
    await_workers(router, "abcdef")


def test_a_replica_is_not_ready_before_it_has_listed_the_pods(serve, api, port):
    api.refusal = 503
    api.put(pod("a", "127.0.0.1"))
    router = serve("--discover-pods", "app=a", "--discover-ports", port, "--ready-timeout", "1ms")
    eventually(lambda: failure(router))
    assert b"have not been listed" in router.get("/ready").body
    api.refusal = None
    eventually(lambda: router.get("/ready").status == 200)
    assert set(workers(router)) == {"a"}


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ([], {"both": "[::1]", "four": "127.0.0.2"}),
        (["--discover-family", "ipv4"], {"both": "127.0.0.1", "four": "127.0.0.2"}),
        (["--discover-family", "ipv6"], {"both": "[::1]"}),
    ],
)
def test_a_dual_stack_pod_is_one_worker(serve, api, port, flags, hosts):
    api.put(pod("both", "::1", "127.0.0.1"))
    api.put(pod("four", "127.0.0.2"))
    router = serve("--discover-pods", "app=a", "--discover-ports", port, *flags)
    await_workers(router, hosts)
    assert {name: found["url"] for name, found in workers(router).items()} == {
        name: f"http://{host}:{port}" for name, host in hosts.items()
    }


def test_a_pool_gives_the_selector_and_the_ports(serve, api, fake, engines):
    first, second = (fake(None).server_port for _ in range(2))
    events = int(engines().endpoint.rpartition(":")[2])
    api.put(pod("a", "127.0.0.1", labels={"app": "a", "example.com/tier": "x", "llm-d.ai/role": "decode"}))
    api.put(pod("b", "127.0.0.1", labels={"app": "b"}))
    api.put(pool("other", {"app": "b"}, first), POOLS)
    router = serve("--discover-pool", "p", "--discover-events-port", events)
    eventually(lambda: "no InferencePool named p" in failure(router))

    api.put(pool("p", {"app": "a", "example.com/tier": "x"}, first, second), POOLS)
    await_workers(router, [f"a:{first}", f"a:{second}"])
    found = workers(router)[f"a:{second}"]
    assert (found["role"], found["endpoints"]) == ("decode", {"0": f"tcp://127.0.0.1:{events + 1}"})

    api.put(pool("p", {"app": "b"}, first), POOLS)
    await_workers(router, "b")
    api.put(pool("p", {}, first), POOLS)
    eventually(lambda: "no labels" in failure(router))
    assert set(workers(router)) == {"b"}
    api.delete("p", POOLS)
    await_workers(router, [])
    assert router.stop() == 0


def test_wrong_settings_are_named(api, tmp_path):
    pods = ["--model", "m", "--discover-pods", "app=a"]
    for flags, env, words in (
        (pods, {"KUBERNETES_SERVICE_HOST": ""}, "KUBERNETES_SERVICE_HOST"),
        ([*pods, "--service-account-dir", tmp_path], api.env, f"{tmp_path}/token"),
        (pods[2:], {}, "needs --model"),
        ([*pods, "--discover-pool", "p"], {}, "only one of"),
        ([*pods, "--discover-ports", "8000,8000"], {}, "different ports"),
        ([*pods, "--discover-ports", "70000"], {}, "different ports"),
        (["--model", "m", "--discover-pool", "p", "--discover-ports", "1"], {}, "needs --discover-pods"),
    ):
        result = kvatlas("serve", "--listen", "127.0.0.1:0", *flags, env={"KUBERNETES_SERVICE_HOST": ""} | env)
        assert result.returncode == 2 and words in result.stderr, result.stderr
