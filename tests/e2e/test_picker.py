"""The endpoint picker, as a gateway sees it. `./run check gateway` puts a real Envoy in front of it."""

import json
import signal

import grpc
import pytest
from certificates import certify
from fake_gateway import NOT_SERVING, SERVING, TOKEN, Gateway, wire
from harness import eventually, free_port, kvatlas
from service_api import active, await_exact, register, reserve, warnings, workers
from streams import metric

PROMPT = {"model": "m", "prompt": list(range(100)), "stream": True}
PROCESSOR = "envoy.service.ext_proc.v3.ExternalProcessor"


@pytest.fixture
def gateway(stage):
    made = []

    def start(*flags, **options):
        made.append(Gateway(stage, *flags, **options))
        return made[-1]

    yield start
    for each in made:
        each.close()


def endpoint(server):
    return server.url.split("//")[1]


def fleet(fake, router, names):
    """Starts workers, and returns their endpoints."""
    return [endpoint(fake(router, name)) for name in names]


def record(router, call):
    """Waits for the record of a call that has ended."""
    return eventually(lambda: router.get(f"/requests?request_id={call.headers['x-request-id']}").json)[0]


def await_idle(router):
    gauges = ("kvatlas_proxy_active_requests", "kvatlas_http_buffered_bytes", "kvatlas_reservations")
    eventually(lambda: not any(metric(router, gauge) for gauge in gauges))


def test_a_chat_is_tokenized_and_goes_to_the_worker_that_has_it(stage, gateway):
    broker = stage.nats()
    front = gateway("--nats", broker.url)
    engines = {name: stage.mock_engine(name, "--nats", broker.url, "--no-delay") for name in "abc"}
    await_exact(front.router, *engines)
    for number, (name, engine) in enumerate(engines.items()):
        chat = {"model": "m", "messages": [{"role": "user", "content": f"word{number} " * 500}], "max_tokens": 2}
        engine.post("/v1/chat/completions", chat, headers={"x-kvatlas-flush": "1"})
        eventually(lambda name=name: workers(front.router)[name]["ranks"][0]["blocks"]["gpu"] > 0)

        call = front.pick(chat, path="/v1/chat/completions?trace=1")
        assert call.endpoints[0] == endpoint(engine) and set(call.endpoints) == set(map(endpoint, engines.values()))
        assert json.loads(call.body) == chat and active(front.router)[name] == 1
        reply = engine.post("/v1/chat/completions", call.body)
        shown = call.reply(reply.body, content_type="application/json", served=endpoint(engine))
        hit = reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert hit > 0 and (shown["x-kvatlas-worker"], shown["x-kvatlas-cached-tokens"]) == (name, str(hit))
        assert (record(front.router, call)["outcome"], active(front.router)[name]) == ("ok", 0)
    assert metric(front.router, "kvatlas_exact_predictions_total") == 3


def test_the_first_output_ends_the_prefill(gateway, fake):
    front = gateway()
    fake(front.router)
    call = front.pick(PROMPT)
    call.begin_reply()
    assert metric(front.router, "kvatlas_worker_active_prefill_tokens") == 100
    call.relay()
    assert metric(front.router, "kvatlas_worker_active_prefill_tokens") == 0
    call.relay(b'data: {"usage":{"prompt_tokens":100,"completion_tokens":7}}\n\ndata: [DONE]\n\n', last=True)
    found = record(front.router, call)
    assert found["ttft_ms"] > 0 and found["output_tokens"] == 7 and found["streamed"]


def test_a_subset_confines_the_choice(gateway, fake):
    front = gateway()
    a, b, c = fleet(fake, front.router, "abc")
    front.pick(PROMPT, subset=[a]).reply()
    assert front.pick(PROMPT).endpoints[0] == a
    assert set(front.pick(PROMPT, subset=[b, c, "10.0.0.1:1", "nonsense"]).endpoints) == {b, c}
    assert set(front.pick(PROMPT, subset=f"{b}, {c}").endpoints) == {b, c}
    for subset in ([], ["10.0.0.1:1"], [""]):
        call = front.pick(PROMPT, subset=subset)
        assert call.status == 503 and b"3 outside the gateway's subset" in call.refusal.body


def test_names_and_ipv6_addresses_become_plain_endpoints(stage, gateway, fake):
    front = gateway()
    worker = fake(None)
    register(front.router, "named", url=worker.url.replace("127.0.0.1", "localhost"))
    eventually(lambda: front.pick(PROMPT).endpoints == [endpoint(worker)])

    port = free_port()
    flags = ["--listen", f"[::1]:{port}", "--worker", "six", "--model", "m"]
    stage.start(front.router.command[0], "mock-engine", *flags, port=port, host="::1")
    register(front.router, "six", url=f"http://[0:0:0:0:0:0:0:1]:{port}")
    assert front.pick(PROMPT, subset=[f"[0::1]:{port}"]).endpoints == [f"[::1]:{port}"]


def test_the_fallbacks_are_the_next_best_and_the_load_follows_the_gateway(gateway, fake):
    front = gateway("--policy", "least-loaded")
    a, b, c, d = fleet(fake, front.router, "abcd")
    for busy in (b, b, b, c, c, d):
        front.pick(PROMPT, subset=[busy])
    call = front.pick(PROMPT)
    assert call.endpoints == [a, d, c]
    assert call.begin_reply(served=c)["x-kvatlas-worker"] == "c"
    assert active(front.router) == {"a": 0, "b": 3, "c": 3, "d": 1}
    call.relay(last=True)
    found = record(front.router, call)
    assert (found["worker_id"], [attempt["worker_id"] for attempt in found["failed_attempts"]]) == ("c", ["a"])
    assert metric(front.router, "kvatlas_proxy_retries_total") == 1


def test_a_reply_from_an_unknown_server_passes_and_counts_for_no_worker(gateway, fake):
    front = gateway()
    fake(front.router)
    call = front.pick(PROMPT)
    assert call.begin_reply(served="10.0.0.1:1") == {} and active(front.router) == {"w": 0}
    call.relay(last=True)
    found = record(front.router, call)
    assert (found["worker_id"], found["outcome"]) == (None, "ok")


def test_a_decode_worker_serves_alone(gateway, fake):
    front = gateway()
    fake(front.router, "p", role="prefill")
    decode = endpoint(fake(front.router, "d", role="decode"))
    call = front.pick(PROMPT)
    assert call.endpoints == [decode] and json.loads(call.body) == PROMPT


def test_a_stored_response_is_asked_of_the_worker_that_made_it(gateway, fake):
    front = gateway("--policy", "round-robin")
    fleet(fake, front.router, "abc")
    made = front.pick({"model": "m", "input": "Hello"}, path="/v1/responses")
    made.reply(b'{"id":"resp_1","object":"response"}', content_type="application/json")
    assert [front.pick(None, path="/v1/responses/resp_1").endpoints for _ in range(3)] == [made.endpoints[:1]] * 3
    unknown = front.pick(None, path="/v1/responses/resp_2")
    assert unknown.reply(b"{}", status=404, content_type="application/json") and not warnings(front.router)


def test_a_rank_is_named_and_its_fallbacks_have_that_rank(gateway, fake):
    front = gateway("--policy", "round-robin")
    wide, narrow = fake(None), fake(None)
    for name, worker, ranks in (("wide", wide, 3), ("narrow", narrow, 2)):
        for rank in range(ranks):
            register(front.router, name, url=worker.url, dp_rank=rank)
    calls = [front.pick(PROMPT, headers={"x-data-parallel-rank": 9}) for _ in range(5)]
    seen = {(call.endpoints[0], call.headers["x-data-parallel-rank"]): len(call.endpoints) for call in calls}
    both = {(endpoint(worker), rank): 2 for worker in (wide, narrow) for rank in "01"}
    assert seen == both | {(endpoint(wide), "2"): 1}

    call = next(
        call for call in calls if call.endpoints[0] == endpoint(wide) and call.headers["x-data-parallel-rank"] == "1"
    )
    shown = call.reply(served=endpoint(narrow))
    assert (shown["x-kvatlas-worker"], shown["x-kvatlas-dp-rank"]) == ("narrow", "1")


def test_a_tenants_headers_choose_its_group_and_salt_its_prompt(gateway, fake):
    front = gateway("--group-header", "x-group", "--salt-header", "x-tenant")
    fake(front.router, "other")
    own = endpoint(fake(front.router, "own", routing_group="gold"))
    headers = {"x-group": "gold", "x-tenant": "acme", "x-data-parallel-rank": 3, "x-other": "\xff"}
    call = front.pick(PROMPT | {"cache_salt": "theirs"}, headers=headers)
    assert call.endpoints == [own] and json.loads(call.body) == PROMPT | {"cache_salt": "acme"}
    assert call.removed == {"x-group", "x-tenant", "x-data-parallel-rank"}
    assert call.headers["content-length"] == str(len(call.body))
    assert json.loads(front.pick(PROMPT, path="/v1/%63ompletions", headers=headers).body)["cache_salt"] == "acme"
    assert front.pick(PROMPT | {"kv_transfer_params": {"do_remote_prefill": True}}, headers=headers).status == 400


def test_a_request_waits_in_the_queue_until_there_is_room_or_its_time_is_up(gateway, fake):
    front = gateway("--max-worker-requests", 1)
    fake(front.router)
    reserve(front.router, [1], selection_id="taken")
    shed = front.pick(PROMPT, headers={"x-envoy-expected-rq-timeout-ms": 200})
    assert (shed.status, shed.headers["retry-after"]) == (429, "1")

    leaving, waiting = front.call().ask(PROMPT), front.call().ask(PROMPT)
    eventually(lambda: metric(front.router, "kvatlas_queue_requests") == 2)
    leaving.hang_up()
    eventually(lambda: metric(front.router, "kvatlas_queue_requests") == 1)
    front.router.delete("/reservations/taken")
    assert int(waiting.pick().reply()["x-kvatlas-queue-ms"]) > 0
    await_idle(front.router)


def test_a_worker_that_fails_its_requests_is_ejected(gateway, fake):
    front = gateway("--policy", "round-robin")
    good = endpoint(fake(front.router, "good"))
    bad = endpoint(fake(front.router, "bad", {"/v1/completions": lambda handler: handler.reply(500, {})}))

    def is_ejected():
        call = front.pick(PROMPT)
        call.reply(b"{}", status=500 if call.endpoints[0] == bad else 200, content_type="application/json")
        return "ejected" in warnings(front.router)

    eventually(is_ejected)
    assert front.pick(PROMPT).endpoints == [good]


@pytest.mark.parametrize("cancels", [True, False], ids=["cancelled", "closed"])
@pytest.mark.parametrize("steps", range(4), ids=["upload", "picked", "head", "token"])
def test_the_load_is_released_wherever_the_stream_ends(gateway, fake, steps, cancels):
    front = gateway()
    fake(front.router)
    call = front.call().ask(PROMPT, ends=steps > 0)
    for step in [call.pick, call.begin_reply, call.relay][:steps]:
        step()
    eventually(lambda: active(front.router)["w"] == 1 if steps else metric(front.router, "kvatlas_http_buffered_bytes"))
    call.hang_up() if cancels else call.outbox.put(None)
    await_idle(front.router)
    if steps:
        assert record(front.router, call)["outcome"] == "client_left"
    elif not cancels:
        assert call.answers.code() == grpc.StatusCode.ABORTED
    assert front.router.stop() == 0


def test_a_gateway_that_stops_sending_after_its_request_still_gets_a_worker(gateway, fake):
    front = gateway()
    worker = fake(front.router)
    call = front.call().ask({"model": "m", "prompt": "to be tokenized"}, modes=None)
    call.outbox.put(None)
    assert call.pick().endpoints == [endpoint(worker)]


def test_requests_and_replies_may_end_with_their_headers_or_with_trailers(gateway, fake):
    front = gateway()
    fake(front.router)
    bare = [front.pick(None, path=path) for path in ("/v1/models", "/health", "/v1/chat/completions")]
    for call in bare:
        call.begin_reply(204, content_type="", ends=True)
        call.end()

    trailed = front.call().ask(PROMPT, ends=False)
    trailed.send(request_trailers=wire.HttpTrailers())
    assert json.loads(trailed.pick().body) == PROMPT and trailed.has_trailers
    trailed.begin_reply()
    trailed.relay()
    trailed.send(response_trailers=wire.HttpTrailers())
    assert next(trailed.answers).HasField("response_trailers")
    assert {record(front.router, call)["outcome"] for call in [*bare, trailed]} == {"ok"}


def test_a_large_body_comes_back_whole_and_then_takes_no_memory(gateway, fake):
    front = gateway("--no-tokenize")
    fake(front.router)
    body = json.dumps({"model": "m", "prompt": "".join(map(str, range(4_500_000)))}).encode()
    call = front.pick(body)
    assert len(body) > 30e6 and call.body == body
    call.begin_reply()
    call.relay(TOKEN * 30_000)
    eventually(lambda: metric(front.router, "kvatlas_http_buffered_bytes") == 0)


def test_bad_requests_and_a_gateway_that_is_set_up_wrongly_are_told_why(gateway, fake):
    front = gateway("--max-body-bytes", "2MiB", "--max-buffered-bytes", "3MiB")
    assert front.pick(PROMPT).status == 503
    fake(front.router)
    for body, options, status, words in (
        (b"{", {}, 400, "JSON"),
        (PROMPT | {"model": "n"}, {}, 404, '"n"'),
        (b"x", {"headers": {"content-encoding": "gzip"}}, 415, "uncompressed"),
        (b"x", {"headers": {"content-length": 3 << 20}}, 413, "exceeds the limit"),
        (b"x" * (3 << 20), {}, 413, "exceeds the limit"),
        (PROMPT | {"user": "u" * 1_500_000}, {}, 413, "--max-buffered-bytes"),
        (PROMPT, {"headers": {"cookie": "c" * 70_000}}, 431, "headers"),
        (PROMPT, {"modes": wire.ProtocolConfiguration(request_body_mode=2)}, 500, "FULL_DUPLEX_STREAMED"),
    ):
        call = front.pick(body, **options)
        assert call.status == status and words in json.loads(call.refusal.body)["error"]["message"]
        call.end()
    headless = front.call()
    headless.send(request_body=wire.HttpBody(body=b"{}"))
    assert b"request_header_mode" in headless.pick().refusal.body
    garbled = front.channel.stream_stream(f"/{PROCESSOR}/Process")(iter([b"\xff\xff\xff"]))
    assert garbled.code() == grpc.StatusCode.ABORTED
    await_idle(front.router)


def test_requests_beyond_the_limit_are_refused_at_once(gateway, fake):
    front = gateway("--max-connections", 3)
    fake(front.router)
    first, *_ = (front.pick(PROMPT) for _ in range(3))
    assert b"--max-connections" in front.pick(PROMPT).refusal.body
    first.reply()
    eventually(lambda: front.pick(PROMPT).endpoints)


def test_secret_scores_are_shown_only_with_a_reply_that_succeeded(gateway, fake, tmp_path):
    (tmp_path / "token").write_text("t")
    front = gateway("--guard-queries", "--token-file", tmp_path / "token")
    fake(front.router, headers={"Authorization": "Bearer t"})
    assert ["x-kvatlas-worker" in front.pick(PROMPT).reply(status=status) for status in (200, 400)] == [True, False]


def test_a_stopping_router_says_so_and_finishes_its_streams(gateway, fake):
    front = gateway("--stop-delay", "3s")
    fake(front.router)
    eventually(lambda: front.health("readiness") == front.health(PROCESSOR) == front.health("") == SERVING)
    with pytest.raises(grpc.RpcError, match="no such service"):
        front.health("another")
    call = front.pick(PROMPT)
    call.begin_reply()
    front.router.signal(signal.SIGTERM)
    eventually(lambda: front.health("readiness") == front.health(PROCESSOR) == NOT_SERVING)
    assert front.health("liveness") == SERVING and front.pick(PROMPT).reply()

    eventually(lambda: not front.router._accepts())
    call.relay()
    call.relay(last=True)
    call.end()
    assert front.router.child.wait(60) == 0 and "cut off" not in front.router.log


def test_streams_that_outlast_the_drain_are_cut(gateway, fake):
    front = gateway("--drain-timeout", "200ms")
    fake(front.router)
    calls = [front.pick(PROMPT), front.call().ask(PROMPT, ends=False)]
    assert front.router.stop() == 0 and "cut off" in front.router.log
    assert grpc.StatusCode.OK not in [call.answers.code() for call in calls]


def test_tls_asks_for_no_certificate_unless_it_is_told_to(gateway, fake, tmp_path):
    identity = certify(tmp_path, "router")
    front = gateway(*identity.flags, authority=identity)
    fake(front.router)
    assert front.pick(PROMPT).reply()


def test_tls_checks_clients_and_follows_a_renewal(gateway, fake, tmp_path):
    old, new = certify(tmp_path, "old"), certify(tmp_path, "new")
    files, client = old.issue("router"), old.issue("client")
    front = gateway(*files.flags, "--tls-client-ca-file", old.cert, authority=old, client=client)
    fake(front.router)
    call = front.pick(PROMPT)

    def admits(authority, identity):
        with front.connect(authority, identity) as channel:
            try:
                return front.health("liveness", channel) == SERVING
            except grpc.RpcError:
                return False

    assert not admits(None, None) and not admits(old, None) and not admits(old, new.issue("stranger"))
    renewed = new.issue("renewed")
    files.cert.write_bytes(renewed.cert.read_bytes())
    eventually(lambda: "reload_failed" in warnings(front.router))
    assert admits(old, client)
    files.key.write_bytes(renewed.key.read_bytes())
    eventually(lambda: admits(new, client))
    assert call.reply()


def test_an_open_or_taken_address_is_refused(gateway):
    def serve(*flags):
        return kvatlas("serve", "--listen", "127.0.0.1:0", "--picker-listen", *flags)

    assert "--tls-client-ca-file" in serve("192.0.2.1:9002").stderr
    assert serve("127.0.0.1:0", "--shadow").returncode == serve("9002").returncode == 2
    running = gateway()
    assert kvatlas("serve", "--picker-listen", "127.0.0.1:0", "--listen", endpoint(running.router)).returncode == 1
    taken = serve(running.address)
    assert taken.returncode == 1 and "cannot listen" in taken.stderr and "already in use" in taken.stderr
