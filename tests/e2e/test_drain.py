"""Draining a worker: the command, the count over all replicas, and how long a drain lasts."""

import signal

from fake_engine import start_relay
from harness import KVATLAS, eventually, free_port, kvatlas
from service_api import choosable, register, reserve, workers


def idle_workers(stage):
    url = stage.mock_engine("engine", "--no-delay").url
    return ["--model", "m", "--workers", f"a={url},b={url}/"]


def peers(stage):
    """Two replicas without a broker. Both get the same list of peers, which names both."""
    ports = [free_port(), free_port()]
    flags = ["--peers", ",".join(f"http://127.0.0.1:{port}" for port in ports), *idle_workers(stage)]
    return [stage.serve(*flags, port=port) for port in ports]


def drain(service, worker="a"):
    return service.post("/drain", {"instance_id": worker}).json


def hold_requests_on_a(service, count):
    service.post("/drain?local=1", {"instance_id": "b"})
    held = [reserve(service, [1])["selection_id"] for _ in range(count)]
    service.post("/undrain?local=1", {"instance_id": "b"})
    return held


def test_the_command_drains_with_the_token_and_undoes_it(stage):
    token = {"KVATLAS_TOKEN": "t"}
    service = stage.serve(*idle_workers(stage), env=token)
    command = ["drain", "--url", service.url]
    assert "KVATLAS_TOKEN" in kvatlas(*command, "a").stderr
    assert kvatlas(*command, "a", "--wait", env=token).stdout == "worker a is drained: 0 requests in flight\n"
    assert choosable(service) == {"b"}
    assert kvatlas(*command, "a", "--undo", env=token).returncode == 0
    assert choosable(service) == {"a", "b"}
    for unknown in (["c"], ["a", "--dp-rank", 1], ["a", "--model", "n"]):
        result = kvatlas(*command, *unknown, env=token)
        assert result.returncode == 1 and "there is no worker" in result.stderr
    assert kvatlas(*command).returncode == 2


def test_a_drain_counts_each_peer_once_and_wait_ends_with_the_last_request(stage):
    first, second = peers(stage)
    held = hold_requests_on_a(second, 3)
    assert drain(first)["active_requests"] == drain(second)["active_requests"] == 3
    result = kvatlas("drain", "a", "--url", first.url, "--wait", "--timeout", "1ms")
    assert result.returncode == 1 and "3 requests in flight" in result.stderr
    waiting = stage.start(KVATLAS, "drain", "a", "--url", first.url, "--wait")
    eventually(lambda: "3 requests" in waiting.log)
    for selection in held:
        assert waiting.child.poll() is None
        second.delete("/reservations/" + selection)
    assert waiting.child.wait(30) == 0


def test_a_frozen_peer_is_named_and_a_dead_one_is_not(stage):
    first, second = peers(stage)
    second.signal(signal.SIGSTOP)
    assert drain(first)["uncounted_peers"] == [second.url]
    second.kill()
    assert drain(first)["uncounted_peers"] == []


def test_a_restarted_router_has_its_peers_drains_before_it_serves(stage):
    first, second = peers(stage)
    drain(first)
    for service in (first, second):
        service.kill()
        service.start()
        assert choosable(service) == {"b"}


def test_waiting_puts_a_drain_back_on_a_lone_router(stage):
    service = stage.serve(*idle_workers(stage))
    hold_requests_on_a(service, 1)
    waiting = stage.start(KVATLAS, "drain", "a", "--url", service.url, "--wait")
    eventually(lambda: "1 request in flight" in waiting.log)
    service.kill()
    service.start()
    assert waiting.child.wait(30) == 0 and choosable(service) == {"b"}


def test_a_drain_holds_when_a_relay_or_a_replica_restarts_but_not_for_another_engine(stage, engines):
    broker, events = stage.nats(), engines()
    first, second = (stage.serve("--nats", broker.url) for _ in range(2))
    relay = start_relay(stage, broker, events, "--url", stage.mock_engine("old").url, worker="a")
    eventually(lambda: choosable(first) == choosable(second) == {"a"})
    drain(first)
    eventually(lambda: workers(second)["a"]["drained"])

    relay.stop()
    eventually(lambda: workers(first)["a"]["ranks"][0]["silent"])
    relay.start()
    eventually(lambda: not workers(first)["a"]["ranks"][0]["silent"])
    assert workers(first)["a"]["drained"]
    first.kill()
    first.start()
    eventually(lambda: workers(first).get("a", {}).get("drained"))

    relay.stop()
    start_relay(stage, broker, events, "--url", stage.mock_engine("new").url, worker="a")
    eventually(lambda: choosable(first) == choosable(second) == {"a"})


def test_a_drain_ends_with_an_engine_that_stops_after_its_relay(stage, engines):
    broker, server = stage.nats(), stage.mock_engine("a")
    service = stage.serve("--nats", broker.url)
    relay = start_relay(stage, broker, engines(), "--url", server.url, worker="a")
    eventually(lambda: choosable(service))
    drain(service)
    relay.stop()
    server.stop()
    eventually(lambda: not workers(service))
    server.start()
    relay.start()
    eventually(lambda: choosable(service) == {"a"})


def test_unregistering_ends_a_drain_only_where_the_worker_was_removed(stage):
    first, second = peers(stage)
    drain(first)
    first.delete("/workers/a")
    assert first.get("/drains").json["sources"] == [] and choosable(second) == {"b"}
    register(first, "a")
    assert choosable(first) == {"a", "b"}
    eventually(lambda: choosable(second) == {"a", "b"})
