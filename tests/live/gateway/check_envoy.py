"""A real Envoy, which asks the picker over TLS and sends streamed chats to mock workers."""

import random
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from certificates import certify
from envoy_setup import envoy_command, envoy_config, without_picker
from harness import eventually, free_port
from service_api import active, await_exact, warnings
from streams import Stream, metric, usage_of

CHAT = "/v1/chat/completions"
SUBSET_FILTER = """http_filters:
                  - name: subset
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          function envoy_on_request(handle)
                            local only = handle:headers():get("x-only")
                            if only then
                              handle:streamInfo():dynamicMetadata():set(
                                "envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", {only})
                            end
                          end"""


def chat(text="Hello", tokens=8, messages=()):
    messages = [*messages, {"role": "user", "content": text}]
    return {
        "model": "m",
        "messages": messages,
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


class Site:
    def __init__(self, stage, *flags, edit=lambda config: config, engine_flags=()):
        self.authority = certify(Path(tempfile.mkdtemp(dir=stage.folder)), "authority")
        broker, picker_port, port = stage.nats(), free_port(), free_port()
        pace = ["--step-time", "5ms", "--prefill-rate", 10**6, *engine_flags]
        self.engines = {name: stage.mock_engine(name, "--nats", broker.url, *pace) for name in "abcd"}
        flags = [*self.authority.issue("router").flags, "--picker-listen", f"127.0.0.1:{picker_port}", *flags]
        self.router = stage.serve("--nats", broker.url, *flags, tls=self.authority.client())
        await_exact(self.router, *self.engines)
        config = envoy_config(port, picker_port, [engine.port for engine in self.engines.values()], self.authority.cert)
        self.envoy = stage.start(*envoy_command(edit(config)), port=port)
        self.await_serving()

    def await_serving(self):
        eventually(lambda: self.envoy.post(CHAT, chat()).status == 200)

    def long_stream(self):
        stream = Stream(self.envoy, CHAT, chat(tokens=100_000))
        stream.read_until(b"data: ")
        return stream

    def await_idle(self):
        """Neither the router nor any engine that still runs has a request left."""
        eventually(
            lambda: not metric(self.router, "kvatlas_proxy_active_requests") and not any(active(self.router).values())
        )
        assert metric(self.router, "kvatlas_http_buffered_bytes") == 0
        for engine in self.engines.values():
            eventually(lambda engine=engine: engine.child.poll() or not metric(engine, "vllm:num_requests_running"))


def hit_rate(server, engines):
    """Plays 48 conversations of 6 turns, 16 at a time."""
    for engine in engines.values():
        engine.post("/reset_prefix_cache")
        engine.post("/flush")

    def converse(seed):
        generator = random.Random(seed)
        messages, usages = [{"role": "system", "content": f"You are helper {seed % 3}. " * 40}], []
        for _ in range(6):
            body = chat(" ".join(generator.choices(["red", "green", "blue", "grey"], k=300)), messages=messages)
            usages.append(usage_of(server.post(CHAT, body)))
            messages = [*body["messages"], {"role": "assistant", "content": "Yes."}]
        return usages

    with ThreadPoolExecutor(16) as threads:
        usages = [usage for found in threads.map(converse, range(48)) for usage in found]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def test_the_hit_rate_is_the_proxys(stage, capsys):
    site, alone = Site(stage), Site(stage, edit=without_picker)
    picked, proxied = hit_rate(site.envoy, site.engines), hit_rate(site.router, site.engines)
    rotated = hit_rate(alone.envoy, alone.engines)
    with capsys.disabled():
        print(f"\nhits: {picked:.1%} with the picker, {proxied:.1%} with the proxy, {rotated:.1%} with Envoy alone")
    assert abs(picked - proxied) < 0.02 and picked > rotated + 0.1
    site.await_idle()
    assert metric(site.router, "kvatlas_proxy_hang_ups_total") == 0


def test_a_client_cannot_choose_the_worker_but_the_gateway_can_limit_the_choice(stage):
    site = Site(stage, edit=lambda config: config.replace("http_filters:", SUBSET_FILTER))
    body = chat("word " * 300)
    for name, engine in site.engines.items():
        reply = site.envoy.post(CHAT, body, headers={"x-only": f"127.0.0.1:{engine.port}"})
        assert reply.headers["x-kvatlas-worker"] == name
    own = {"x-gateway-destination-endpoint": f"127.0.0.1:{site.engines['a'].port}"}
    site.router.post("/drain", {"instance_id": "a"})
    assert site.envoy.post(CHAT, body, headers=own).headers["x-kvatlas-worker"] != "a"
    refused = site.envoy.post(CHAT, body, headers={"x-only": "127.0.0.1:1"})
    assert refused.status == 503 and "outside the gateway's subset" in refused.json["error"]["message"]
    assert metric(site.router, "kvatlas_proxy_retries_total") == 0


def test_ranks_and_salts_reach_the_worker(stage):
    site = Site(stage, "--salt-header", "x-tenant", engine_flags=["--dp-ranks", 2])

    def cached(tenant):
        reply = site.envoy.post(CHAT, chat("word " * 300), headers={"x-tenant": tenant, "x-kvatlas-flush": "1"})
        found = usage_of(reply)["prompt_tokens_details"]["cached_tokens"]
        assert found == int(reply.headers["x-kvatlas-cached-tokens"])
        return found > 0

    assert [cached(tenant) for tenant in "abcdefabcdef"] == [False] * 6 + [True] * 6


def test_a_request_waits_in_the_queue_or_is_shed(stage):
    site = Site(stage, "--max-worker-requests", 1, "--queue-timeout", "3s")
    streams = [site.long_stream() for _ in site.engines]
    shed = site.envoy.post(CHAT, chat())
    assert (shed.status, shed.headers["retry-after"]) == (429, "1")
    with Stream(site.envoy, CHAT, chat()):
        eventually(lambda: metric(site.router, "kvatlas_queue_requests") == 1)
    eventually(lambda: metric(site.router, "kvatlas_queue_left_early_total", "client_left") == 1)
    with Stream(site.envoy, CHAT, chat()) as waiting:
        eventually(lambda: metric(site.router, "kvatlas_queue_requests") == 1)
        for stream in streams:
            stream.close()
        waiting.read_until(b"[DONE]")
    site.await_idle()


def test_a_killed_worker_cuts_only_its_own_streams(stage):
    # With checks this rare, only the gateway can notice.
    site = Site(stage, "--health-interval", "60s")
    body = chat("word " * 300)
    holder = site.envoy.post(CHAT, body).headers["x-kvatlas-worker"]
    with Stream(site.envoy, CHAT, body | {"max_tokens": 100_000}) as stream:
        assert stream.header("x-kvatlas-worker") == holder
        site.engines[holder].kill()
        assert not stream.read_until(None).endswith(b"0\r\n\r\n")
    replies = [site.envoy.post(CHAT, body) for _ in range(10)]
    assert all(usage_of(reply) and reply.headers["x-kvatlas-worker"] != holder for reply in replies)
    assert metric(site.router, "kvatlas_worker_retries_total", f'worker="{holder}"') >= 1

    for engine in site.engines.values():
        engine.kill()
    assert site.envoy.post(CHAT, body).status == 503
    site.await_idle()


def test_a_killed_picker_fails_its_requests_and_frees_the_workers(stage):
    site = Site(stage)
    with site.long_stream() as stream:
        site.router.kill()
        assert not stream.read_until(None).endswith(b"0\r\n\r\n")
    assert site.envoy.post(CHAT, chat()).status >= 500
    site.router.start()
    site.await_serving()
    site.await_idle()


def test_a_picker_that_is_stopped_finishes_its_streams(stage):
    site = Site(stage)
    with Stream(site.envoy, CHAT, chat(tokens=400)) as stream:
        stream.read_until(b"data: ")
        site.router.signal(signal.SIGTERM)
        stream.read_until(b"[DONE]\n\n\r\n0\r\n\r\n")
    assert site.router.child.wait(60) == 0 and "cut off" not in site.router.log


def test_clients_that_hang_up_leave_nothing_behind(stage):
    site = Site(stage)
    for stream in [site.long_stream() for _ in range(50)]:
        stream.close()
    with Stream(site.envoy, CHAT, chat()) as half:
        half.read_until(b"0\r\n\r\n")
        half.socket.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nContent-Length: 9000\r\n\r\n{{".encode())
        eventually(lambda: metric(site.router, "kvatlas_http_buffered_bytes") > 0)
    eventually(lambda: metric(site.router, "kvatlas_http_buffered_bytes") == 0)
    site.await_idle()
    assert metric(site.router, "kvatlas_proxy_hang_ups_total") == 50 and not warnings(site.router)


@pytest.mark.parametrize("kills", [False, True], ids=["first choice", "fallback"])
def test_bodies_of_30_mb_arrive_whole(stage, kills):
    site = Site(stage, "--health-interval", "60s")
    body = chat("word " * 300)
    first = site.envoy.post(CHAT, body)
    if kills:
        site.engines[first.headers["x-kvatlas-worker"]].kill()
    # The prompt comes last, so the worker can read it only if all the rest has arrived.
    large = {"user": "u" * 30_000_000} | body
    with ThreadPoolExecutor(3) as threads:
        for reply in threads.map(lambda _: site.envoy.post(CHAT, large), range(3)):
            assert usage_of(reply)["prompt_tokens"] == usage_of(first)["prompt_tokens"]
    site.await_idle()


def test_a_gateway_with_a_client_certificate_is_admitted(stage, tmp_path):
    clients = certify(tmp_path, "clients")
    own = clients.issue("envoy")
    shown = f"tls_certificates: [{{certificate_chain: {{filename: {own.cert}}}, private_key: {{filename: {own.key}}}}}]"
    picker_port, port, identity = free_port(), free_port(), certify(tmp_path, "router")
    engine = stage.mock_engine("a", "--no-delay")
    flags = [*identity.flags, "--tls-client-ca-file", clients.cert, "--model", "m", "--workers", f"a={engine.url}"]
    stage.serve("--picker-listen", f"127.0.0.1:{picker_port}", *flags)

    def envoy(port, edit):
        return stage.start(
            *envoy_command(edit(envoy_config(port, picker_port, [engine.port], identity.cert))), port=port
        )

    known = envoy(port, lambda config: config.replace("alpn_protocols", f"{shown}\n            alpn_protocols"))
    eventually(lambda: known.post(CHAT, chat()).status == 200)
    assert envoy(free_port(), lambda config: config).post(CHAT, chat()).status >= 500
