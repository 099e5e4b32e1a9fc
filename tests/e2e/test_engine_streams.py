"""Gaps, restarts, ranks and shared sockets. Where the reader is a parameter, `serve` and `relay` must agree."""

import msgpack
import pytest
from fake_engine import CLEARED, A, B, C, D, Watched, local_endpoint, removed, start_relay, stored
from harness import eventually, sanitizer


@pytest.fixture(params=["serve", "relay"])
def follow(request, stage):
    def direct(engine):
        return Watched(stage.serve()).register(engine)

    def relayed(engine):
        broker = stage.nats()
        service = stage.serve("--nats", broker.url)
        start_relay(stage, broker, engine)
        return Watched(service)

    def start(engine):
        worker = (direct if request.param == "serve" else relayed)(engine)
        engine.await_subscriber()
        return worker

    return start


@pytest.mark.parametrize("topic_in_replay", [False, True])
def test_history_and_gaps_come_from_the_replay_socket_once(follow, engines, topic_in_replay):
    engine = engines(topic="t", topic_in_replay=topic_in_replay)
    engine.send(stored([1], A))
    worker = follow(engine)
    engine.send(stored([2], B, parent=1), lost=True)
    engine.send(stored([3], C, parent=2))
    worker.until(A + B + C, 12, "exact")
    engine.send(removed(3))
    worker.until(A + B + C, 8, "exact")


def test_the_last_batch_before_a_pause_is_fetched_without_further_traffic(follow, engines):
    engine = engines()
    worker = follow(engine)
    engine.send(stored([1, 2], A + B))
    worker.until(A + B, 8, "exact")
    engine.send(removed(2), lost=True)
    worker.until(A + B, 4, "exact")


@pytest.mark.parametrize("replay", [False, True])
def test_lost_history_is_forgotten_and_shows_as_partial_until_a_clear(follow, engines, replay):
    engine = engines(replay=replay, buffer_steps=1)
    worker = follow(engine)
    engine.send(stored([1], A))
    worker.until(A, 4, "exact")
    engine.sequence += 1
    engine.send(stored([3], C))
    worker.until(C, 4, "partial")
    assert worker.score(A) == 0
    engine.send(CLEARED, stored([4], D))
    worker.until(D, 4, "exact")


def test_a_sequence_that_goes_back_is_a_restart(follow, engines):
    engine = engines(replay=False)
    worker = follow(engine)
    engine.sequence = 41
    engine.send(stored([1], A))
    worker.until(A, 4, "partial")
    engine.sequence = 0
    engine.send(stored([1], B + C, block_size=8))
    worker.until(B + C, 8, "exact")
    assert worker.score(A + B) == 0


@pytest.mark.parametrize("batches", [0, 1, 3])
def test_a_restart_is_noticed_however_far_the_new_run_has_counted(follow, engines, batches):
    engine = engines()
    worker = follow(engine)
    engine.send(stored([1], A))
    worker.until(A, 4, "exact")
    engine.stop()
    engine.start()
    for _ in range(batches):
        engine.send(stored([2], B), lost=True)
    worker.until(A, 0, "exact")
    worker.until(B, 4 if batches else 0, "exact")


def test_the_batches_rank_names_the_source(follow, engines):
    engine = engines(rank=2)
    engine.send(stored([1], A))
    worker = follow(engine)
    eventually(lambda: worker.match(A).get("dp") == {"2": 4} and len(worker.ranks()) == 1)


def test_an_engine_that_dials_is_heard_on_a_bound_socket(follow, engines):
    engine = engines(dial=local_endpoint(), topic="anything")
    worker = follow(engine)
    engine.send(stored([1], A))
    worker.until(A, 4, "exact")


def test_a_wrong_event_port_is_named(follow, engines):
    engine = engines(replay=False)
    worker = follow(engine)
    engine.stop()
    eventually(lambda: f"nothing is listening at {engine.endpoint}" in worker.problems())
    engine.start()
    eventually(lambda: "nothing is listening" not in worker.problems())


@pytest.mark.parametrize("fault", ["middle", "end marker", "tail"])
def test_a_replay_that_drops_messages_is_asked_for_again(stage, engines, fault):
    engine = engines()
    for name, block in enumerate([A, B, C, D]):
        engine.send(stored([name], block, parent=name - 1 if name else None))
    cut = {
        "middle": lambda sent: sent[:1] + sent[3:],
        "end marker": lambda sent: sent[:-1],
        "tail": lambda sent: sent[:2],
    }
    engine.tamper = lambda sent: cut[fault](sent) if len(engine.requests) == 1 else sent
    worker = Watched(stage.serve()).register(engine)
    worker.until(A + B + C + D, 16, "exact")
    assert len(engine.requests) >= 2
    engine.await_subscriber().send(removed(3))
    worker.until(A + B + C + D, 12, "exact")


@pytest.mark.parametrize(
    ("count", "tokens", "replayed"), [(800, 240_000, False), (60, 3_200_000, False), (800, 240_000, True)]
)
def test_a_flood_of_large_batches_waits_in_the_engine(stage, follow, engines, count, tokens, replayed):
    if sanitizer():
        pytest.skip("a sanitizer changes the use of memory")
    engine = engines(replay=replayed)
    large = stored(list(range(10, 10 + tokens // 400)), [100_000] * tokens, block_size=400)
    payload = msgpack.packb([0, [large], 0])

    def flood():
        for _ in range(count):
            engine.send_payload(payload)
        engine.send(CLEARED, stored([1], A * 100, block_size=400))

    if replayed:
        flood()
    worker = follow(engine)
    if not replayed:
        flood()
    worker.until(A * 100, 400, "exact")
    assert worker.status()["gaps"] == 0
    assert max(process.peak_memory() for process in stage.processes) < (64 << 20) + 16 * len(payload)


def test_a_port_that_is_not_a_publisher_is_named(stage, engines):
    service, engine = stage.serve(), engines()
    for name, endpoint in {"http": service.url.replace("http", "tcp"), "replay": engine.replay_endpoint}.items():
        worker = Watched(service, name).register(engine, endpoint=endpoint)
        eventually(lambda worker=worker: "is not a ZMQ publisher" in worker.problems())


def test_a_bad_endpoint_is_refused_and_changes_nothing(stage, engines, tmp_path):
    service, engine = stage.serve(), engines(replay=False)
    worker = Watched(service).register(engine)
    engine.await_subscriber().send(stored([1], A))
    worker.until(A, 4)
    precious = tmp_path / "precious"
    precious.write_text("kept")
    for fields in [
        *(
            {"endpoint": text}
            for text in ("127.0.0.1:5557", "tcp://127.0.0.1", "tcp://*:5557", "tcp://127.0.0.1:70000")
        ),
        {"endpoint": engine.endpoint, "replay_endpoint": "inproc://x"},
        {"endpoint": f"ipc://{precious}", "bind": True},
        {"endpoint": engine.endpoint, "bind": True},
    ]:
        reply = service.post("/register", {"instance_id": "w", "model_name": "m"} | fields)
        assert reply.status in (400, 409) and fields.get("replay_endpoint", fields["endpoint"]) in reply.json["error"]
    assert (worker.score(A), precious.read_text()) == (4, "kept")


def test_engines_on_one_socket_are_told_apart_by_topic(stage, engines):
    service, endpoint = stage.serve(), local_endpoint()
    senders = [engines(dial=endpoint, topic=topic, replay=False) for topic in ("w0", "kv@w1@m", "own", "stranger")]
    workers = [Watched(service, "w0").register(senders[0]), Watched(service, "w1").register(senders[1])]
    workers += [Watched(service, "w2").register(senders[2], topic="own"), Watched(service, "w3").register(senders[3])]
    for sender, block in zip(senders, [A, B, C, D], strict=True):
        sender.await_subscriber().send(stored([1], block))
    for worker, block in zip(workers, [A, B, C], strict=False):
        worker.until(block, 4, "exact")
        assert sum(worker.status()["blocks"].values()) == 1
    eventually(lambda: "topic 'stranger'" in workers[3].problems())

    senders[0].stop()
    eventually(lambda: not workers[0].status()["connected"])
    assert (workers[1].status()["connected"], workers[1].status()["state"]) == (True, "exact")


def test_a_worker_gives_back_a_topic_that_turns_out_to_be_anothers(stage, engines):
    service, sender = stage.serve(), engines(dial=local_endpoint(), topic="kv@second@other", replay=False)
    first = Watched(service, "first").register(sender)
    sender.await_subscriber().send(stored([1], A))
    first.until(A, 4)
    second = Watched(service, "second").register(sender)
    sender.send(stored([2], B))
    second.until(B, 4, "partial")
    first.until(A, 0)
    assert "topic names the model 'other'" in second.problems()


def test_workers_are_discovered_by_their_topics(stage, engines):
    endpoint = local_endpoint()
    service = stage.serve("--bind-events", endpoint)
    for address, block in {"10.0.0.1:8000": A, "10.0.0.2:8000": B}.items():
        engines(dial=endpoint, topic=f"kv@{address}@m", replay=False).await_subscriber().send(stored([1], block))
        Watched(service, address).until(block, 4, "exact")


@pytest.mark.parametrize("layout", ["a port each", "one port", "one sequence"])
def test_each_rank_is_a_cache_of_its_own(stage, engines, layout):
    worker = Watched(stage.serve())
    dial = local_endpoint() if layout == "one port" else None
    first = engines(dial=dial, replay=False)
    second = first if layout == "one sequence" else engines(dial=dial, replay=False)
    worker.register(first)
    first.await_subscriber()
    if layout == "a port each":
        worker.register(second, dp_rank=1)
    if second is not first:
        second.await_subscriber()
    for engine, rank, event, scores in [
        (first, 0, stored([1], A), {"0": 4}),
        (second, 1, stored([1], A), {"0": 4, "1": 4}),
        (first, 0, stored([2], B, parent=1), {"0": 8, "1": 4}),
        (second, 1, CLEARED, {"0": 8}),
    ]:
        engine.rank = rank
        engine.send(event)
        eventually(
            lambda scores=scores: {rank: n for rank, n in worker.match(A + B).get("dp", {}).items() if n} == scores
        )
