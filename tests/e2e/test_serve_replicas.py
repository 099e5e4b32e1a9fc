"""Several replicas, and workers that come and go."""

import signal
import threading

from fake_engine import A, local_endpoint, start_relay, stored
from harness import eventually, free_port
from service_api import active, await_exact, choosable, complete, register, reserve, scores, workers
from streams import metric

PROMPT = list(range(33))


def cluster(stage, *ids, replicas=2, flags=()):
    broker = stage.nats()
    services = [stage.serve("--nats", broker.url, *flags) for _ in range(replicas)]
    engines = [stage.mock_engine(worker, "--nats", broker.url, "--no-delay") for worker in ids]
    for service in services:
        await_exact(service, *ids)
    return broker, services, engines


def test_replicas_share_load_until_it_ends_or_its_replica_dies(stage):
    _, (first, second), _ = cluster(stage, "a", "b")
    held = reserve(first, list(range(5000)))
    busy = held["worker_id"]
    eventually(lambda: active(second)[busy] == 1)
    assert second.get("/loads").json == first.get("/loads").json
    assert reserve(second, PROMPT[1:])["worker_id"] != busy
    assert metric(second, "kvatlas_other_replicas") == 1

    first.delete("/reservations/" + held["selection_id"])
    eventually(lambda: active(second)[busy] == 0 and sum(active(first).values()) == 1)
    second.kill()
    eventually(lambda: active(first) == {"a": 0, "b": 0})


def test_load_is_shared_in_parts_when_the_broker_takes_only_small_messages(stage, tmp_path):
    (tmp_path / "nats.conf").write_text("max_payload: 1024\n")
    broker = stage.nats("-c", tmp_path / "nats.conf")
    first, second = (stage.serve("--nats", broker.url, "--policy", "round-robin") for _ in range(2))
    for worker in range(20):
        register(first, worker)
        register(second, worker)
    held = [reserve(first, PROMPT)["selection_id"] for _ in range(20)]
    eventually(lambda: active(second) == dict.fromkeys(range(20), 1))
    for selection in held[1:]:
        first.delete("/reservations/" + selection)
    eventually(lambda: active(second) == active(first))


def test_a_drain_reaches_every_replica_and_ends_with_the_worker(stage):
    broker, (first, second), (engine, _) = cluster(stage, "a", "b")
    complete(engine, PROMPT)
    eventually(lambda: scores(first, PROMPT))
    reserve(first, PROMPT)
    assert first.post("/drain", {"instance_id": "a"}).json["active_requests"] == 1
    assert first.post("/drain", {"instance_id": "c"}).status == 404
    assert choosable(first) == {"b"} and scores(first, PROMPT) == {"a": 32}
    late = stage.serve("--nats", broker.url)
    eventually(lambda: choosable(second) == {"b"} and workers(late).get("a", {}).get("drained"))

    late.post("/undrain", {"instance_id": "a"})
    eventually(lambda: choosable(first) == choosable(second) == {"a", "b"})
    for worker in ("a", "b"):
        second.post("/drain", {"instance_id": worker})
    reply = second.post("/v1/completions", {"model": "m", "prompt": PROMPT})
    assert reply.status == 503 and "2 drained" in reply.json["error"]["message"]

    engine.stop()
    eventually(lambda: all(set(workers(service)) == {"b"} for service in (first, second, late)))
    engine.start()
    eventually(lambda: choosable(first) == choosable(second) == {"a"})


def test_without_a_broker_a_drain_is_passed_to_the_peers(stage):
    first, second = stage.serve(), stage.serve()
    for service, peer in ((first, second), (second, first)):
        assert service.post("/register_peer", {"url": peer.url}).status == 201
        register(service, "a")
        register(service, "b")
    assert first.get("/peers").json == [second.url]
    first.post("/drain", {"instance_id": "a"})
    eventually(lambda: choosable(second) == {"b"})
    assert metric(first, "kvatlas_http_requests_total", 'route="/drain"') == 1
    assert [first.post("/deregister_peer", {"url": second.url}).status for _ in range(2)] == [200, 404]
    assert first.post("/register_peer", {"url": "nonsense"}).status == 400


def test_ready_waits_for_the_first_sync_and_a_replica_follows_only_its_models(stage):
    broker = stage.nats()
    for model in ("m", "n"):
        engine = stage.mock_engine(model, "--nats", broker.url, "--no-delay", model=model)
        engine.post("/v1/completions", {"model": model, "prompt": PROMPT}, headers={"x-kvatlas-flush": "1"})
    broker.signal(signal.SIGSTOP)
    service = stage.serve("--nats", broker.url, "--models", "m", "--ready-timeout", "5m", "--stop-delay", "1m")
    listed = ("--model", "m", "--workers", f"listed={engine.url}")
    impatient = stage.serve("--nats", broker.url, "--ready-timeout", "200ms", *listed)
    eventually(lambda: impatient.get("/ready").status == 200)
    assert (service.get("/ready").status, service.get("/health").status) == (503, 200)

    broker.signal(signal.SIGCONT)
    eventually(lambda: service.get("/ready").status == 200)
    assert scores(service, PROMPT) == {"m": 32} and set(workers(service)) == {"m"}
    service.signal(signal.SIGTERM)
    eventually(lambda: service.get("/ready").status == 503)
    complete(service, PROMPT)


def test_a_replica_that_starts_while_the_broker_is_down_is_not_ready_until_it_is_back(stage):
    broker, (survivor,), _ = cluster(stage, "a", replicas=1)
    eventually(lambda: survivor.get("/ready").status == 200)
    broker.kill()
    restarted = stage.serve("--nats", broker.url, "--ready-timeout", 2)
    eventually(lambda: restarted.get("/status").json["uptime_s"] > 2)
    reply = restarted.get("/ready")
    assert reply.status == 503 and "the broker does not answer" in reply.json["error"]
    assert survivor.get("/ready").status == 200
    broker.start()
    eventually(lambda: restarted.get("/ready").status == 200)
    assert set(workers(restarted)) == {"a"}


def test_ready_waits_for_an_engines_replay_but_not_for_an_engine_that_is_down(stage, engines):
    engine, release = engines(), threading.Event()
    engine.send(stored([1], A))
    engine.tamper = lambda messages: messages if release.is_set() else []
    listed = f"up={engine.endpoint}+{engine.replay_endpoint},down={local_endpoint()}+{local_endpoint()}"
    service = stage.serve("--model", "m", "--workers", listed, "--ready-timeout", "10m")
    eventually(lambda: engine.requests)
    assert service.get("/ready").status == 503
    release.set()
    eventually(lambda: service.get("/ready").status == 200)
    assert scores(service, A) == {"up": 4}


def test_a_relays_heartbeat_does_not_make_its_engine_ready(stage, engines):
    broker, port = stage.nats(), free_port()
    service = stage.serve("--nats", broker.url, "--health-timeout", "5m")
    engine = stage.mock_engine("engine", port=port)
    engine.signal(signal.SIGSTOP)
    start_relay(stage, broker, engines(), "--url", engine.url)
    eventually(lambda: workers(service))
    reply = service.post("/select", {"model_name": "m", "token_ids": PROMPT})
    assert reply.status == 503 and "first health check" in reply.json["error"]
    engine.signal(signal.SIGCONT)
    eventually(lambda: choosable(service) == {"w"})


def test_a_dead_workers_scores_end_when_another_takes_its_address(stage):
    broker, (service,), (old,) = cluster(
        stage, "old", replicas=1, flags=("--silent-after", "5m", "--forget-after", "5m")
    )
    complete(service, PROMPT)
    eventually(lambda: scores(service, PROMPT) == {"old": 32})
    old.kill()
    stage.mock_engine("new", "--nats", broker.url, "--no-delay", port=old.port)
    eventually(lambda: set(workers(service)) == choosable(service) == {"new"})
    assert scores(service, PROMPT) == {}
