"""A fault in the events' path never takes a healthy engine out of service, and a worker that has gone still leaves."""

import re
import signal

import pytest
from fake_engine import A, B, Watched, local_endpoint, start_relay, stored
from harness import eventually, kvatlas
from service_api import attach, await_exact, choosable, complete, register, scores, warnings, workers
from streams import metric

HASTY = ("--silent-after", 1.5, "--forget-after", 2, "--health-interval", "200ms")


def departed(service):
    return {each["worker_id"]: each["how"] for each in service.get("/status").json["departed_workers"]}


def worker_for(service, prompt):
    return complete(service, prompt).headers["x-kvatlas-worker"]


class Relayed:
    """A mock engine's server, with a relay that reads a fake engine's events."""

    def __init__(self, stage, broker, events, name, *flags):
        self.server, self.events = stage.mock_engine(name, "--no-delay"), events
        self.relay = start_relay(stage, broker, events, "--url", self.server.url, *flags, worker=name)
        events.await_subscriber()


@pytest.mark.parametrize(
    ("end", "cause", "how"),
    [("kill", "its relay's heartbeats have stopped", "went_silent"), ("stop", "its relay was shut down", "goodbye")],
)
def test_an_engine_outlives_its_relay_and_leaves_when_it_dies_itself(stage, engines, end, cause, how):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, *HASTY)
    worker = Relayed(stage, broker, engines(), "w")
    worker.events.send(stored([1], A))
    eventually(lambda: scores(service, A) == {"w": 4} and choosable(service))

    getattr(worker.relay, end)()
    eventually(lambda: complete(service, A) and not scores(service, A))
    complete(service, A)
    assert {code: each["cause"] for code, each in warnings(service).items()} == {"silent": cause}
    assert re.search(r"w +0 +nats +partial +yes", kvatlas("status", "--url", service.url).stdout)
    assert metric(service, "kvatlas_worker_in_service") == 1 and departed(service) == {}

    worker.relay.start()
    eventually(lambda: complete(service, A) and scores(service, A) == {"w": 4})
    await_exact(service, "w")
    getattr(worker.relay, end)()
    eventually(lambda: "silent" in warnings(service))
    worker.server.kill()
    eventually(lambda: departed(service) == {"w": how})
    assert workers(service) == {}


def test_conversations_return_to_an_engine_whose_relay_has_died(stage, engines):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, *HASTY)
    fleet = {name: Relayed(stage, broker, engines(), name) for name in "ab"}
    for worker in fleet.values():
        worker.events.send(stored([1], A))
    eventually(lambda: len(scores(service, A)) == len(choosable(service)) == 2)
    prompts = [[topic] * 2000 for topic in range(10, 18)]
    homes = [worker_for(service, prompt) for prompt in prompts]
    assert set(homes) == {"a", "b"}

    fleet["a"].relay.kill()
    eventually(lambda: scores(service, A) == {"b": 4})
    at_a = [prompt for prompt, home in zip(prompts, homes, strict=True) if home == "a"]
    assert {worker_for(service, [*prompt, 1]) for prompt in at_a} == {"a"}


def test_an_engine_that_loses_the_broker_serves_on_and_is_exact_again_afterwards(stage):
    """The engine's broker leaves the cluster and comes back, while the router's stays up."""
    routes = [f"nats://{local_endpoint()[6:]}" for _ in range(2)]
    flags = ("--cluster_name", "c", "--no_advertise", "--routes", ",".join(routes))
    near, far = (stage.nats("--cluster", route, *flags) for route in routes)
    service = stage.serve("--nats", near.url, *HASTY)
    stage.mock_engine("w", "--nats", far.url, "--no-delay")
    await_exact(service, "w")
    prompt = list(range(33))
    complete(service, prompt)
    eventually(lambda: scores(service, prompt))
    far.kill()
    eventually(lambda: complete(service, prompt) and not scores(service, prompt))
    assert "Its engine is up" in warnings(service)["silent"]["remedy"]
    far.start()
    await_exact(service, "w")
    assert scores(service, prompt) == {"w": 32}


def test_silence_takes_out_a_frozen_engine_and_one_that_cannot_be_checked(stage, engines):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, "--silent-after", 2, "--health-timeout", "5m")
    frozen, _ = (stage.mock_engine(name, "--nats", broker.url) for name in ("frozen", "sound"))
    relay = start_relay(stage, broker, engines(), worker="without-url")
    eventually(lambda: len(choosable(service)) == 3)
    frozen.signal(signal.SIGSTOP)
    relay.kill()
    eventually(lambda: choosable(service) == {"sound"})


@pytest.mark.parametrize(("model", "group"), [("m", "other"), ("n", "default")])
def test_a_dead_worker_does_not_live_on_through_another_pools_engine_at_its_address(stage, model, group):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, *HASTY)
    old = stage.mock_engine("old", "--nats", broker.url)
    eventually(lambda: choosable(service))
    old.kill()
    stage.mock_engine("new", "--nats", broker.url, "--routing-group", group, model=model, port=old.port)
    eventually(lambda: set(workers(service)) == {"new"})


def test_the_rank_that_a_relay_assumed_does_not_stay_beside_the_real_one(stage, engines):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url)
    worker = Relayed(stage, broker, engines(rank=2, replay=False), "w", "--no-checkpoint")

    def ranks():
        return [rank["dp_rank"] for rank in Watched(service).ranks()]

    for _ in range(2):
        eventually(lambda: ranks() == [0] and choosable(service))
        worker.events.send(stored([1], A))
        eventually(lambda: ranks() == [2] and choosable(service))
        worker.relay.stop()
        worker.relay.start()
        worker.events.await_subscriber()


@pytest.mark.parametrize("path", ["registered", "by topic", "relayed"])
def test_a_zmq_engine_without_a_url_leaves_when_it_dies_and_returns_with_its_events(stage, engines, path):
    broker, endpoint = stage.nats(), local_endpoint()
    service = stage.serve("--nats", broker.url, "--bind-events", endpoint, *HASTY)
    attach(service, "idle", engines())
    engine = engines(dial=endpoint, topic="kv@w@m") if path == "by topic" else engines()
    if path == "registered":
        Watched(service).register(engine)
    if path == "relayed":
        start_relay(stage, broker, engine, "--forget-after", 2)
    engine.await_subscriber().send(stored([1], A))
    eventually(lambda: scores(service, A) == {"w": 4})

    engine.stop()
    eventually(lambda: departed(service) == {"w": "goodbye" if path == "relayed" else "went_silent"})
    assert scores(service, A) == {} and choosable(service) == set(workers(service)) == {"idle"}
    engine.start()
    engine.await_subscriber().send(stored([2], B))
    Watched(service).until(B, 4, "exact")
    assert scores(service, A) == {} and choosable(service) == {"idle", "w"}


def test_a_disconnected_zmq_engine_without_a_url_is_not_chosen_even_before_it_is_forgotten(stage, engines):
    service = stage.serve("--silent-after", 1.5, "--forget-after", "10m")
    dying, _ = (attach(service, name, engines()) for name in ("dying", "idle"))
    eventually(lambda: workers(service)["dying"]["status"] == "active")
    dying.stop()
    eventually(lambda: choosable(service) == {"idle"})
    assert set(warnings(service)) == {"not_connected"}


@pytest.mark.parametrize("path", ["registered", "by topic"])
def test_a_zmq_engine_with_a_url_loses_only_its_stale_blocks(stage, engines, path):
    endpoint, server = local_endpoint(), stage.mock_engine("w", "--no-delay")
    service = stage.serve("--bind-events", endpoint, *HASTY)
    engine = engines(dial=endpoint, topic="kv@w@m") if path == "by topic" else engines()
    register(service, "w", url=server.url, **({} if engine.dials else {"endpoint": engine.endpoint}))
    engine.await_subscriber().send(stored([1], A))
    eventually(lambda: scores(service, A))
    engine.stop()
    eventually(lambda: complete(service, A) and not scores(service, A))
    complete(service, A)
    assert set(warnings(service)) == {"not_connected"} and workers(service)["w"]["source"] == "zmq"
