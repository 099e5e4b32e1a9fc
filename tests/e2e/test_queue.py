"""Requests that wait at the router. A cap of one request makes them wait whenever a test wants."""

import contextlib
import itertools
import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import eventually, kvatlas
from service_api import await_exact, reserve, select
from streams import Stream, metric

COMPLETIONS = "/v1/completions"


def pool_of(router):
    return router.get("/status").json["pools"][0]


class Capped:
    """A router whose one worker is taken by a reservation until free() is called."""

    def __init__(self, stage, fake, threads, *flags):
        self.router = stage.serve("--max-worker-requests", 1, *flags)
        self.worker = fake(self.router)
        self.threads = threads
        reserve(self.router, [1], selection_id="taken")

    def post(self, token, headers=None):
        return self.router.post(COMPLETIONS, {"model": "m", "prompt": [token]}, headers=headers)

    def enter(self, send, *arguments):
        before = metric(self.router, "kvatlas_queue_entered_total")
        reply = self.threads.submit(send, *arguments)
        eventually(lambda: metric(self.router, "kvatlas_queue_entered_total") > before)
        return reply

    def free(self):
        assert self.router.delete("/reservations/taken").status == 200

    def served(self):
        return [json.loads(request.body)["prompt"][0] for request in self.worker.got(COMPLETIONS)]


@pytest.fixture
def capped(stage, fake):
    with ThreadPoolExecutor(16) as threads:
        yield lambda *flags: Capped(stage, fake, threads, *flags)


def test_a_wait_shows_in_the_reply_the_record_the_metrics_and_the_status(capped):
    fleet = capped()
    reply = fleet.enter(fleet.post, 7)
    eventually(lambda: "requests_waiting" in kvatlas("status", "--url", fleet.router.url).stdout)
    assert "THE QUEUE OF" in kvatlas("status", "--url", fleet.router.url).stdout
    assert metric(fleet.router, "kvatlas_queue_requests", 'model="m"') == 1
    assert pool_of(fleet.router)["longest_wait_s"] >= 1 and fleet.served() == []
    fleet.free()
    assert int(reply.result().headers["x-kvatlas-queue-ms"]) >= 1000
    [record] = eventually(lambda: fleet.router.get("/requests").json)
    assert record["queue_ms"] >= 1000 and record["routing_ms"] <= record["total_ms"] - record["queue_ms"]
    assert metric(fleet.router, "kvatlas_proxy_queue_wait_seconds_count") == 1
    assert fleet.post(8).headers["x-kvatlas-queue-ms"] == "0"


def test_priorities_come_first_and_then_tenants_take_turns(capped):
    fleet = capped("--priority-header", "x-priority", "--salt-header", "x-tenant")
    headers = [{"x-tenant": "a"}] * 3 + [{"x-tenant": "b"}] * 2 + [{"x-tenant": "a", "x-priority": "-1"}]
    replies = [fleet.enter(fleet.post, *each) for each in enumerate(headers)]
    fleet.free()
    assert [reply.result().status for reply in replies] == [200] * 6
    assert fleet.served() == [5, 0, 3, 1, 4, 2]
    refused = fleet.post(9, {"x-priority": "high"})
    assert refused.status == 400 and b"x-priority must be an integer" in refused.body


@pytest.mark.parametrize(
    ("flags", "headers"),
    [
        (["--queue-timeout", "100ms"], {"x-stainless-read-timeout": "NOT_GIVEN"}),
        (["--no-queue"], {}),
        ([], {"x-stainless-read-timeout": "0.2"}),
        ([], {"x-envoy-expected-rq-timeout-ms": "200", "x-stainless-timeout": "600"}),
    ],
)
def test_the_cap_refuses_a_request_whose_time_is_up(capped, flags, headers):
    fleet = capped(*flags)
    reply = fleet.post(7, headers)
    assert (reply.status, reply.headers["retry-after"]) == (429, "1") and b"--max-worker-requests" in reply.body
    assert fleet.served() == []


def test_a_full_queue_lets_its_oldest_request_go(capped):
    fleet = capped("--max-connections", 8)
    replies = [fleet.enter(fleet.post, token) for token in range(5)]
    assert replies[0].result().status == 429
    fleet.free()
    assert [reply.result().status for reply in replies[1:]] == [200] * 4
    assert metric(fleet.router, "kvatlas_queue_left_early_total", "queue_full") == 1


def test_a_client_that_leaves_frees_its_place(capped):
    fleet = capped()
    with Stream(fleet.router, COMPLETIONS, {"model": "m", "prompt": [1]}):
        eventually(lambda: pool_of(fleet.router)["waiting_requests"] == 1)
    eventually(lambda: metric(fleet.router, "kvatlas_queue_left_early_total", "client_left") == 1)
    assert metric(fleet.router, "kvatlas_queue_bytes") == 0
    fleet.free()
    assert fleet.post(2).status == 200 and fleet.served() == [2]


def test_a_stopping_router_tells_waiting_clients_to_retry(capped):
    fleet = capped()
    replies = [fleet.enter(fleet.post, token) for token in range(3)]
    fleet.router.signal(signal.SIGTERM)
    assert {(reply.result().status, reply.result().headers["retry-after"]) for reply in replies} == {(503, "1")}
    assert fleet.router.child.wait(30) == 0


def test_a_waiting_request_goes_to_a_worker_that_joins(capped, fake):
    fleet = capped()
    reply = fleet.enter(fleet.post, 7)
    fake(fleet.router, "new")
    assert reply.result().headers["x-kvatlas-worker"] == "new"


@pytest.mark.parametrize("path", ["/select", "/select_and_reserve"])
def test_a_selection_waits_only_if_it_is_asked_to(capped, path):
    fleet = capped()
    assert "queue_ms" not in select(fleet.router, [2])
    refused = fleet.router.post(path, {"model_name": "m", "token_ids": [2], "max_wait_ms": 50})
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    choice = fleet.enter(lambda: select(fleet.router, [2], path, max_wait_ms=60_000))
    eventually(lambda: pool_of(fleet.router)["longest_wait_s"] > 0.01)
    fleet.free()
    assert choice.result()["worker_id"] == "w" and choice.result()["queue_ms"] >= 10


@contextlib.contextmanager
def agents(routers, count=32):
    """Conversations of 2,000 tokens and more that return after a moment. Yields their replies as they come."""
    stop, replies = threading.Event(), []

    def converse(agent):
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            first = 10_000 * (agent + count * (turn // 50))
            body = {"model": "m", "prompt": list(range(first, first + 2000 + 16 * (turn % 50))), "max_tokens": 1}
            replies.append(random.choice(routers).post(COMPLETIONS, body | {"stream": True}))
            time.sleep(1 if (agent + turn) % 8 == 0 else 0.05)

    with ThreadPoolExecutor(count) as threads:
        conversations = [threads.submit(converse, agent) for agent in range(count)]
        try:
            yield replies
        finally:
            stop.set()
    assert [conversation.result() for conversation in conversations] == [None] * count
    assert {reply.status for reply in replies} == {200}


def small_fleet(stage, replicas, *flags):
    broker = stage.nats()
    routers = [stage.serve("--nats", broker.url, "--queue-timeout", 5, *flags) for _ in range(replicas)]
    for name in "ab":
        stage.mock_engine(name, "--nats", broker.url, "--cache-tokens", 16384, "--prefill-rate", 40_000)
    for router in routers:
        await_exact(router, "a", "b")
    return routers


@pytest.mark.parametrize("replicas", [1, 2])
def test_agents_that_outgrow_the_caches_wait_and_are_all_served(stage, replicas):
    routers = small_fleet(stage, replicas)
    with agents(routers) as replies:
        for router in routers:
            eventually(lambda router=router: pool_of(router)["waiting_requests"] > 0, 90)
        assert pool_of(routers[0])["cache_tokens"] == 2 * 16384
        eventually(lambda: metric(routers[0], "kvatlas_workers_needed") > 2)
    assert any(reply.headers["x-kvatlas-queue-ms"] != "0" for reply in replies)


def test_without_the_queue_an_overcommitted_pool_is_only_reported(stage):
    [router] = small_fleet(stage, 1, "--no-queue")
    with agents([router]) as replies:
        eventually(lambda: pool_of(router)["overcommitted"], 90)
    assert {reply.headers["x-kvatlas-queue-ms"] for reply in replies} == {"0"}


def test_an_engine_without_events_reveals_its_cache_in_its_metrics(stage, fake):
    router = stage.serve("--health-interval", "20ms")
    metrics = b'# HELP\nvllm:cache_config_info{block_size="16",kv_cache_size_tokens="65536"} 1.0\n'
    routes = {
        "/metrics": lambda handler: handler.reply(200, metrics),
        "/v1/models": lambda handler: handler.reply(200, {"data": [{"id": "m", "owned_by": "vllm"}]}),
    }
    worker = fake(router, routes=routes)
    eventually(lambda: router.post(COMPLETIONS, {"model": "m", "prompt": [1]}) and pool_of(router)["cache_tokens"])
    assert pool_of(router)["cache_tokens"] == 65536 and len(worker.got("/metrics")) == 1
