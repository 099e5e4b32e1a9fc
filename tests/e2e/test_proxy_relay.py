"""What crosses the proxy, and what happens when either side fails."""

import http.client
import json
import signal
import threading
from dataclasses import astuple

import pytest
from certificates import certify
from fake_worker import register
from harness import eventually, free_port
from streams import Stream, metric

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PROMPT = {"model": "m", "prompt": list(range(100))}


def load(router, field="active_requests"):
    return sum(entry[field] for entry in router.get("/loads").json)


def test_bodies_pass_byte_for_byte_and_the_tokenizer_sees_the_same_key_order(stage, fake):
    router = stage.serve()
    answer = b'{"z" : 1.50,\n "a":"\\u00e9"}  '
    worker = fake(router, routes={CHAT + "?v=1": lambda h: h.reply(418, answer, [("X-Engine", "e")])})
    tools = b'"tools" : [{"function":{"parameters":{"z":1.0, "a":1e2}}}]'
    messages = b'"messages":[ {"content":"caf\xc3\xa9 \\ud83d \\"q\\"","role":"user"} ]'
    body = b'{ "odd":{"n":NaN},"seed":%d,\r\n%s ,"add_generation_prompt":false ,"model":"m",%s}\n' % (
        2**70,
        tools,
        messages,
    )
    reply = router.post(CHAT + "?v=1", body, headers={"X-Mine": "1", "Connection": "x-hop", "X-Hop": "1"})
    assert (reply.status, reply.body, reply.headers["x-engine"]) == (418, answer, "e")
    assert (reply.headers["x-kvatlas-worker"], reply.headers["x-kvatlas-cached-tokens"]) == ("w", "0")
    (sent,) = worker.got(CHAT + "?v=1")
    assert (sent.body, sent.headers["x-mine"], sent.headers["x-hop"]) == (body, "1", None)
    assert sent.headers["x-request-id"] == reply.headers["x-request-id"]
    assert worker.got("/tokenize")[0].body == b'{"model":"m",%s,"add_generation_prompt":false,%s}' % (tools, messages)


def test_connections_to_a_worker_are_kept(stage, fake):
    router = stage.serve("--threads", 1)
    worker = fake(router)
    for _ in range(20):
        assert router.post(COMPLETIONS, PROMPT).status == 200
    assert len({request.client_port for request in worker.got(COMPLETIONS)}) < 5
    assert not worker.got("/tokenize")


def test_each_piece_is_relayed_at_once_and_the_first_ends_the_prefill(stage, fake):
    router, go = stage.serve(), threading.Semaphore(0)

    def stream(handler):
        handler.begin()
        for piece in (b"data: one\n\n", b"data: two\n\n", b""):
            go.acquire()
            handler.chunk(piece)

    fake(router, routes={COMPLETIONS: stream})
    with Stream(router, COMPLETIONS, PROMPT) as client:
        eventually(lambda: load(router, "active_prefill_tokens") == 100)
        for marker in (b"one", b"two"):
            go.release()
            client.read_until(marker)
            assert (load(router), load(router, "active_prefill_tokens")) == (1, 0)
        go.release()
        client.read_until(b"\r\n0\r\n\r\n")
        assert load(router) == 0


def test_a_client_that_does_not_read_slows_only_its_own_worker_stream(stage, fake):
    router, sent, stalled = stage.serve("--threads", 1), [], threading.Event()
    pieces = 200

    def flood(handler):
        handler.begin()
        for _ in range(pieces):
            alarm = threading.Timer(0.3, stalled.set)
            alarm.start()
            handler.chunk(bytes(1 << 20))
            alarm.cancel()
            sent.append(1)
        handler.chunk(b"")

    fake(router, routes={COMPLETIONS: flood})
    slow = http.client.HTTPConnection("127.0.0.1", router.port)
    slow.request("POST", COMPLETIONS, json.dumps(PROMPT))
    assert stalled.wait(30)
    assert router.post("/v1/embeddings", {"input": "a"}).status == 200
    assert len(sent) < pieces / 2
    reply = slow.getresponse()
    assert sum(map(len, iter(lambda: reply.read(1 << 20), b""))) == pieces << 20


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_hang_up_release_their_load_and_cancel_the_engine(stage, stream):
    router, engine = stage.serve(), stage.mock_engine("w", "--decode-time", 0, "--prefill-rate", 10**6)
    register(router, "w", engine.url)
    clients = [Stream(router, COMPLETIONS, PROMPT | {"max_tokens": 10**6, "stream": stream}) for _ in range(100)]
    eventually(lambda: metric(engine, "vllm:num_requests_running") == 100)
    assert load(router) == 100
    for client in clients:
        if stream:
            client.read_until(b"data: ")
        client.close()
    eventually(lambda: metric(engine, "vllm:request_success_total", "abort") == 100)
    eventually(lambda: metric(router, "kvatlas_proxy_active_requests") == 0)
    assert load(router) == load(router, "active_prefill_tokens") == load(router, "active_decode_blocks") == 0


FAILURES = {
    "closes": lambda h: h.hang_up(),
    "closes after its head": lambda h: (h.begin(), h.hang_up()),
    "is unavailable": lambda h: h.reply(503, {}),
    "speaks no HTTP": lambda h: h.wfile.write(b"nonsense\r\n\r\n"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_request_moves_on_from_a_worker_that_fails_before_the_first_byte(stage, fake, failure):
    router = stage.serve("--policy", "round-robin")
    bad, good = fake(router, "bad", {COMPLETIONS: FAILURES[failure]}), fake(router, "good")
    for _ in range(4):
        reply = router.post(COMPLETIONS, PROMPT)
        assert (reply.status, reply.headers["x-kvatlas-worker"]) == (200, "good")
    assert bad.got(COMPLETIONS) and len(good.got(COMPLETIONS)) == 4
    assert load(router) == 0


def test_retries_are_bounded_but_dead_addresses_use_none(stage, fake):
    router = stage.serve("--max-retries", 1)
    workers = [fake(router, f"w{n}", {COMPLETIONS: lambda h: h.hang_up()}) for n in range(4)]
    reply = router.post(COMPLETIONS, PROMPT)
    assert reply.status == 502 and "closed before the reply" in reply.json["error"]["message"]
    assert sum(bool(worker.got(COMPLETIONS)) for worker in workers) == 2

    fake(router, "live", model="n")
    for n in range(8):
        register(router, f"dead{n}", f"http://127.0.0.1:{free_port()}", model="n")
    assert router.post(COMPLETIONS, PROMPT | {"model": "n"}).headers["x-kvatlas-worker"] == "live"
    assert load(router) == 0


def test_a_reply_that_breaks_off_is_cut_and_not_repeated(stage, fake):
    router = stage.serve()
    routes = {COMPLETIONS: lambda h: (h.begin(), h.chunk(b"data: one\n\n"), h.hang_up())}
    workers = [fake(router, name, routes) for name in "ab"]
    with pytest.raises(http.client.IncompleteRead):
        router.post(COMPLETIONS, PROMPT)
    assert sum(len(worker.got(COMPLETIONS)) for worker in workers) == 1
    eventually(lambda: load(router) == 0)


def test_a_request_leaves_a_frozen_worker(stage, fake):
    router = stage.serve("--health-interval", "50ms", "--health-timeout", "500ms")
    engine = stage.mock_engine("frozen")
    register(router, "frozen", engine.url)
    with Stream(router, COMPLETIONS, PROMPT | {"max_tokens": 10**6}) as client:
        eventually(lambda: load(router) == 1)
        fake(router, "other")
        engine.signal(signal.SIGSTOP)
        assert client.header("x-kvatlas-worker") == "other"


def test_a_reply_from_a_worker_that_freezes_is_cut(stage):
    router = stage.serve("--health-interval", "50ms", "--health-timeout", "500ms")
    engine = stage.mock_engine("frozen")
    register(router, "frozen", engine.url)
    with Stream(router, COMPLETIONS, PROMPT | {"max_tokens": 10**5, "stream": True}) as client:
        client.read_until(b"data: ")
        engine.signal(signal.SIGSTOP)
        assert not client.read_until(None).endswith(b"0\r\n\r\n")
    eventually(lambda: "its reply has stalled" in router.log and load(router) == 0)


def test_a_worker_that_never_replies_times_out(stage, fake):
    router = stage.serve("--reply-timeout", "100ms")
    fake(router, routes={COMPLETIONS: lambda h: h.wait_for_hang_up()})
    reply = router.post(COMPLETIONS, PROMPT)
    assert reply.status == 503 and "--reply-timeout" in reply.json["error"]["message"]
    assert load(router) == 0


def test_health_checks_take_a_worker_out_and_bring_it_back(stage, fake):
    router = stage.serve("--health-interval", "50ms")
    assert router.post(COMPLETIONS, PROMPT).status == 503
    worker = fake(router, routes={"/health": lambda h: h.reply(500, {})})
    eventually(lambda: router.post(COMPLETIONS, PROMPT).status == 503)
    reply = router.post(COMPLETIONS, PROMPT)
    assert "failing health checks" in reply.json["error"]["message"] and reply.headers["retry-after"]
    del worker.routes["/health"]
    eventually(lambda: router.post(COMPLETIONS, PROMPT).status == 200)
    assert router.post(COMPLETIONS, PROMPT | {"model": "other"}).status == 404


def test_a_model_whose_last_worker_has_left_is_unavailable_and_not_unknown(stage, fake):
    router = stage.serve()
    fake(router, "leaving")
    fake(router, "staying", model="other")
    assert router.post(COMPLETIONS, PROMPT).status == 200
    assert router.post("/unregister", {"instance_id": "leaving", "model_name": "m"}).status == 200
    reply = router.post(COMPLETIONS, PROMPT)
    assert reply.status == 503 and reply.headers["retry-after"]
    assert router.post(COMPLETIONS, PROMPT | {"model": "misspelt"}).status == 404


@pytest.mark.parametrize(
    ("given", "prefix"), [("/v1", ""), ("/v1/", ""), ("/engine/v1", "/engine"), ("/dev1", "/dev1")]
)
def test_a_workers_url_may_be_the_base_url_of_an_openai_client(stage, fake, given, prefix):
    router, worker = stage.serve(), fake(None)
    register(router, "w", worker.url + given)
    assert router.post(COMPLETIONS, PROMPT).status == 200
    assert worker.got(prefix + COMPLETIONS)
    eventually(lambda: worker.got(prefix + "/health"))


def test_sigterm_lets_a_stream_finish(stage, fake):
    router, go = stage.serve(), threading.Event()
    fake(router, routes={COMPLETIONS: lambda h: (h.begin(), h.chunk(b"one"), go.wait(), h.chunk(b"two"), h.chunk(b""))})
    with Stream(router, COMPLETIONS, PROMPT) as client:
        client.read_until(b"one")
        router.signal(signal.SIGTERM)
        eventually(lambda: refuses_connections(router))
        go.set()
        assert client.read_until(None).endswith(b"two\r\n0\r\n\r\n")
    assert router.child.wait(30) == 0


def refuses_connections(server):
    try:
        server.get("/health")
    except ConnectionError as error:
        return isinstance(error, ConnectionRefusedError)


def test_https_workers_need_a_trusted_certificate_for_their_name(stage, fake, tmp_path):
    certificate = astuple(certify(tmp_path, "worker", "IP:127.0.0.1"))
    trusting, wary = stage.serve("--engine-ca-file", certificate[0]), stage.serve()
    worker = fake(trusting, routes={COMPLETIONS: lambda h: h.reply(200, h.body)}, certificate=certificate)
    body = json.dumps({"model": "m", "prompt": list(range(10**6))}).encode()
    for _ in range(2):
        assert trusting.post(COMPLETIONS, body).body == body

    register(wary, "w", worker.url)
    register(trusting, "misnamed", worker.url.replace("127.0.0.1", "localhost"), model="n")
    eventually(lambda: "self-signed" in wary.log and "hostname mismatch" in trusting.log)
    assert wary.post(COMPLETIONS, PROMPT).status == trusting.post(COMPLETIONS, PROMPT | {"model": "n"}).status == 503


def test_inference_routes_pass_and_administration_routes_do_not(stage, fake):
    router = stage.serve("--pass-route", "/v1/custom")
    worker = fake(router)
    for path in ("/v1/embeddings", "/v1/rerank", "/v1/messages", "/tokenize", "/v1/custom"):
        assert router.post(path, {"model": "m", "input": "a"}).headers["x-kvatlas-worker"] == "w"
    before = [request for request in worker.received if request.method == "POST"]
    for path in (
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter/",
        "/v1/%6coad_lora_adapter",
        "/v1/../reset_prefix_cache",
        "/v1/responses/../load_lora_adapter",
    ):
        assert router.post(path, {"model": "m"}).status == 403
    assert router.post("/reset_prefix_cache").status == 404
    assert router.get(CHAT).status == 405
    assert [request for request in worker.received if request.method == "POST"] == before


def test_a_form_goes_to_a_worker_of_its_model(stage, fake):
    router = stage.serve()
    fake(router, "a", model="a")
    worker = fake(router, "z", model="z")
    form = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nz\r\n--b--\r\n'
    router.post("/v1/audio/transcriptions", form, headers={"Content-Type": "multipart/form-data; boundary=b"})
    assert worker.got("/v1/audio/transcriptions")[0].body == form


def test_bad_bodies_are_refused_before_any_worker(stage, fake):
    router = stage.serve("--max-body-bytes", "1MiB")
    worker = fake(router)
    for body, status, words in [
        (b"", 400, "JSON object"),
        (b"[1]", 400, "JSON object"),
        (b'{"model": "m", "prompt": "a', 400, "not valid JSON"),
        (b'{"model": "m" "prompt": "a"}', 400, "not valid JSON"),
        (b'{"model": "m", "prompt": "a"} {}', 400, "not valid JSON"),
        (b'{"model": "m", "prompt": "\xff"}', 400, "UTF-8"),
        (b'{"model": "m", "x": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", 400, "nested"),
        ({"model": 1}, 400, "model must be a string"),
        (PROMPT | {"prompt": [*range(1000), 2**32]}, 400, "prompt[1000]"),
        (PROMPT | {"prompt": [[1], [2, -1]]}, 400, "prompt[1]"),
        (PROMPT | {"prompt": ["a", -1]}, 400, "prompt[1]"),
        (PROMPT | {"prompt": [[1], 2**32]}, 400, "prompt[1]"),
        (PROMPT | {"prompt": [1, 1.5]}, 400, "prompt[1]"),
        (PROMPT | {"stop_token_ids": [2**64]}, 400, "stop_token_ids[0]"),
        (PROMPT | {"prompt": "a" * 2**21}, 413, "limit"),
    ]:
        reply = router.post(COMPLETIONS, body)
        assert (reply.status, words in reply.json["error"]["message"]) == (status, True), reply.body
    assert not worker.got(COMPLETIONS)
