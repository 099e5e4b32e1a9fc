"""Workers that fail requests or health checks, and requests that fail on every worker."""

import http.client
import json
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import eventually, sanitizer
from streams import Stream

COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"
ERROR = {"error": {"message": "CUDA is on fire", "code": 500}}


def prompt(n, **fields):
    return {"model": "m", "prompt": [n, *range(99)]} | fields


def event(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


def stream_of(*payloads):
    return lambda h: (h.begin(), *(h.chunk(event(payload)) for payload in payloads), h.chunk(b""))


def problems(router, code):
    return [problem for problem in router.get("/status").json["problems"] if problem["code"] == code]


def in_service(router):
    return {worker["worker_id"] for worker in router.get("/workers").json if worker["ranks"][0]["in_service"]}


def from_clients(worker, path=COMPLETIONS):
    return [request for request in worker.got(path) if request.headers["user-agent"] != "kvatlas-probe"]


FAULTS = {
    "status 500": lambda h: h.reply(500, ERROR),
    "status 429": lambda h: h.reply(429, {}),
    "status 400": lambda h: h.reply(400, {}),
    "status 404": lambda h: h.reply(404, {}),
    "inside a 200 reply": stream_of(ERROR),
    "CUDA is on fire": lambda h: h.reply(200, ERROR),
    "closed before the reply": lambda h: h.hang_up(),
    "error 500 inside": stream_of({"choices": []}, ERROR),
}


@pytest.mark.parametrize("policy", ["default", "least-loaded"])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_failing_worker_of_eight_is_ejected_and_named(stage, fake, fault, policy):
    router = stage.serve("--policy", policy)
    bad = fake(router, "bad", {COMPLETIONS: FAULTS[fault]})
    for n in range(7):
        fake(router, f"good{n}")
    failed = []

    def send(n):
        reply = router.post(COMPLETIONS, prompt(n))
        failed.append(reply.status != 200 or b"error" in reply.body)

    def send_some():
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(send, range(len(failed), len(failed) + 200)))
        return problems(router, "ejected")

    (problem,) = eventually(send_some)
    assert problem["worker_id"] == "bad" and fault in problem["cause"]
    assert sum(failed) < 0.03 * len(failed)
    assert len(in_service(router)) == 7
    if (fault, policy) == ("status 500", "default"):
        del bad.routes[COMPLETIONS]
        eventually(lambda: "bad" in in_service(router))


@pytest.mark.parametrize("status", [400, 500])
def test_a_request_that_fails_everywhere_takes_no_worker_out(stage, fake, status):
    router = stage.serve()
    routes = {COMPLETIONS: lambda h: h.reply(status if b"evil" in h.body else 200, {})}
    workers = [fake(router, f"w{n}", routes) for n in range(4)]
    assert router.post(COMPLETIONS, prompt(0)).status == 200
    for _ in range(150):
        assert router.post(COMPLETIONS, prompt(0, user="evil")).status == status
        assert len(in_service(router)) == 4
    # The budget starts with 100 retries, and gains a fifth of one for each request and ten a second.
    sent = sum(len(from_clients(worker)) for worker in workers)
    assert sent < 151 + 100 + 31 + 10 * router.get("/status").json["uptime_s"]


def test_at_most_half_of_the_workers_are_ejected(stage, fake):
    router = stage.serve("--policy", "round-robin", "--max-retries", 3)
    fake(router, "good")
    for n in range(3):
        fake(router, f"bad{n}", {COMPLETIONS: FAULTS["status 500"]})
    eventually(lambda: router.post(COMPLETIONS, prompt(0)) and len(in_service(router)) == 2)
    for n in range(20):
        assert router.post(COMPLETIONS, prompt(n)).status == 200
    assert len(in_service(router)) == 2


def test_a_request_that_crashes_workers_is_refused_when_its_client_sends_it_again(stage, fake):
    def serve(handler):
        if b"poison" not in handler.body:
            return handler.reply(200, {})
        handler.server.socket.shutdown(socket.SHUT_RDWR)
        handler.server.routes["/health"] = lambda h: h.hang_up()
        handler.hang_up()

    router = stage.serve("--health-interval", "50ms")
    workers = [fake(router, f"w{n}", {COMPLETIONS: serve}) for n in range(8)]
    assert router.post(COMPLETIONS, prompt(0, user="poison")).status == 502
    eventually(lambda: len(in_service(router)) == 5)
    again = router.post(COMPLETIONS, prompt(0, user="poison"))
    assert again.status == 422 and "3 workers crashed" in again.json["error"]["message"]
    assert sum(len(from_clients(worker)) for worker in workers) == 3
    assert router.post(COMPLETIONS, prompt(0)).status == 200


def test_a_worker_that_hangs_and_passes_its_checks_is_named_and_then_avoided(stage, fake):
    router = stage.serve("--policy", "round-robin")
    hung = fake(router, "hung", {COMPLETIONS: lambda h: h.wait_for_hang_up()})
    with Stream(router, COMPLETIONS, prompt(0)):
        eventually(lambda: hung.got(COMPLETIONS))
        good = fake(router, "good")
        assert router.post(COMPLETIONS, prompt(1)).status == 200
        (problem,) = eventually(lambda: problems(router, "stalled"))
        assert problem["worker_id"] == "hung"
        for n in range(2, 6):
            assert router.post(COMPLETIONS, prompt(n)).status == 200
    assert len(from_clients(good)) == 5


SICK_CHECKS = {"slow": lambda h: h.wait_for_hang_up(), "failing": lambda h: h.reply(503, {})}


@pytest.mark.parametrize("sickness", SICK_CHECKS)
def test_checks_that_most_workers_fail_refuse_and_move_nothing(stage, fake, sickness):
    router, go = stage.serve("--health-interval", "50ms", "--health-timeout", "100ms"), threading.Event()
    routes = {COMPLETIONS: lambda h: (b"slow" in h.body and go.wait(), h.reply(200, {}))}
    workers = [fake(router, f"w{n}", routes) for n in range(3)]
    with Stream(router, COMPLETIONS, prompt(0, user="slow")) as waiting:
        for worker in workers:
            worker.routes["/health"] = SICK_CHECKS[sickness]
        eventually(lambda: problems(router, "health_checks_ignored"))
        checks = len(workers[0].got("/health"))
        eventually(
            lambda: router.post(COMPLETIONS, prompt(1)).status == 200 and len(workers[0].got("/health")) > checks + 15
        )
        go.set()
        assert waiting.header("x-kvatlas-worker")
    assert sum(b"slow" in request.body for worker in workers for request in worker.received) == 1
    assert not problems(router, "unhealthy")


def test_one_failed_check_takes_no_worker_out(stage, fake):
    router = stage.serve("--health-interval", "20ms")
    worker = fake(router, routes={"/health": lambda h: h.reply(500 if len(h.server.got("/health")) % 2 else 200, {})})
    while len(worker.got("/health")) < 20:
        assert router.post(COMPLETIONS, prompt(0)).status == 200


def test_a_sleeping_worker_gets_no_requests_until_it_wakes(stage, fake):
    router = stage.serve("--health-interval", "50ms", "--policy", "round-robin")
    sleeper = fake(router, "sleeper", {"/is_sleeping": lambda h: h.reply(200, {"is_sleeping": True})})
    fake(router, "awake")
    eventually(lambda: problems(router, "asleep"))
    assert {router.post(COMPLETIONS, prompt(n)).headers["x-kvatlas-worker"] for n in range(4)} == {"awake"}
    sleeper.routes["/is_sleeping"] = lambda h: h.reply(200, {"is_sleeping": False})
    eventually(lambda: router.post(COMPLETIONS, prompt(0)).headers["x-kvatlas-worker"] == "sleeper")


@pytest.mark.skipif(sanitizer() == "asan", reason="UBSan needs a pipe to check an object's type")
def test_a_router_without_descriptors_blames_itself(stage, fake):
    router = stage.serve("--health-interval", "50ms")
    close = [("Connection", "close")]
    fake(
        router,
        routes={
            path: lambda h: h.reply(200, {}, close) for path in (COMPLETIONS, "/health", "/v1/models", "/is_sleeping")
        },
    )
    client = http.client.HTTPConnection("127.0.0.1", router.port)

    def ask(method, path, body=None):
        client.request(method, path, body)
        reply = client.getresponse()
        return reply.status, json.loads(reply.read())

    assert ask("POST", COMPLETIONS, json.dumps(prompt(0)))[0] == 200
    limits = resource.prlimit(router.child.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(router.child.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        for _ in range(5):
            status, body = ask("POST", COMPLETIONS, json.dumps(prompt(0)))
            assert status == 503 and body["error"]["message"].startswith("the router cannot open a connection")
    finally:
        resource.prlimit(router.child.pid, resource.RLIMIT_NOFILE, limits)
    assert problems(router, "router_starved") and not problems(router, "unhealthy")
    assert ask("POST", COMPLETIONS, json.dumps(prompt(0)))[0] == 200


def test_a_responses_stream_is_in_its_prefill_and_can_move_until_its_first_output(stage, fake):
    router, go = stage.serve("--policy", "round-robin"), threading.Event()

    def opens_as(name):
        return {"response": {"id": f"resp_{name}"}, "type": "response.created"}

    first = fake(router, "a", {RESPONSES: lambda h: (h.begin(), h.chunk(event(opens_as("a"))), go.wait(), h.hang_up())})
    fake(router, "b", {RESPONSES: stream_of(opens_as("b"), {"type": "response.output_text.delta"})})
    with Stream(router, RESPONSES, {"model": "m", "input": "x" * 400, "stream": True}) as client:
        eventually(lambda: first.got(RESPONSES))
        assert [entry["active_prefill_tokens"] for entry in router.get("/loads").json] == [100, 0]
        go.set()
        text = client.read_until(b"delta")
    assert b"resp_b" in text and b"resp_a" not in text
