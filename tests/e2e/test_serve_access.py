"""Tokens, secrets and limits."""

import re
import socket

from fake_engine import A, stored
from harness import ROOT, eventually, free_port, kvatlas, request
from service_api import attach, await_exact, complete, register, reserve, scores, warnings, workers
from streams import metric

OPEN = {"/", "/health", "/ready", "/openapi.json"}
QUERIES = {"/query", "/query_by_hash", "/select", "/metrics"}


def unguarded(service, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return {
        path
        for path, methods in service.get("/openapi.json").json["paths"].items()
        for method in methods
        if request(method.upper(), service.url + path.replace("{id}", "x"), headers=headers).status != 401
    }


def test_routes_that_change_or_list_take_the_token_and_the_proxy_its_own(stage, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    service = stage.serve("--token-file", tmp_path / "token", env={"KVATLAS_PROXY_TOKEN": "pr0xy"})
    paths = set(service.get("/openapi.json").json["paths"])
    proxied = {path for path in paths if path.startswith("/v1/")}
    assert unguarded(service) == unguarded(service, "s3cre") == OPEN | QUERIES
    assert unguarded(service, "pr0xy") == OPEN | QUERIES | proxied
    assert unguarded(service, "s3cret") == paths - proxied

    assert "KVATLAS_TOKEN" in kvatlas("status", "--url", service.url).stderr
    assert kvatlas("status", "--url", service.url, env={"KVATLAS_TOKEN": "s3cret"}).returncode == 0
    assert "s3cret" not in service.log
    strict = stage.serve("--guard-queries", env={"KVATLAS_TOKEN": "a", "KVATLAS_PROXY_TOKEN": "b"})
    assert unguarded(strict) == OPEN


def test_listening_beyond_loopback_needs_a_token_or_a_flag():
    # The missing --model stops it just after that check, so nothing is ever bound.
    command = ["serve", "--listen", f"0.0.0.0:{free_port()}", "--workers", "1=tcp://127.0.0.1:1"]
    refused = kvatlas(*command)
    assert refused.returncode == 2 and "--allow-unauthenticated" in refused.stderr
    assert "needs --model" in kvatlas(*command, "--allow-unauthenticated").stderr
    assert "needs --model" in kvatlas(*command, env={"KVATLAS_TOKEN": "t"}).stderr


def test_a_page_of_another_site_cannot_change_the_service(stage):
    service = stage.serve()
    reply = service.post("/register", {"instance_id": 1, "model_name": "m"}, headers={"Sec-Fetch-Site": "cross-site"})
    assert reply.status == 403 and not workers(service)


def test_a_wrong_broker_password_is_reported_without_showing_it(stage):
    broker = stage.nats("--user", "router", "--pass", "right")
    service = stage.serve("--nats", broker.url.replace("//", "//router:wr0ngpw@"), "--ready-timeout", 0)
    eventually(lambda: "uthoriz" in warnings(service)["broker_unreachable"]["cause"])
    eventually(lambda: "[broker_unreachable]" in service.log)
    assert "wr0ngpw" not in service.log + service.get("/status").body.decode() + service.get("/metrics").body.decode()


def test_the_broker_permissions_in_the_manual_are_enough(stage, tmp_path):
    config = re.search(r"```\n(authorization .*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)[1]
    (tmp_path / "nats.conf").write_text(re.sub(r"\$(\w+)_PASSWORD", lambda name: f'"{name[1].lower()}-pw"', config))
    broker = stage.nats("-c", tmp_path / "nats.conf")

    def login(user):
        return {"KVATLAS_NATS": broker.url, "KVATLAS_NATS_USER": user, "KVATLAS_NATS_PASSWORD": f"{user}-pw"}

    complete(stage.mock_engine("w", "--no-delay", env=login("worker")), [1] * 17)
    replicas = [stage.serve(env=login("router")) for _ in range(2)]
    eventually(lambda: scores(replicas[0], [1] * 16) == {"w": 16} and metric(replicas[0], "kvatlas_other_replicas"))
    await_exact(replicas[1], "w")
    assert "Violation" not in broker.log


def test_requests_beyond_a_limit_are_refused_by_name(stage):
    service = stage.serve("--max-tokens", 100, "--max-body-bytes", "4KiB", "--max-reservations", 1)
    register(service, 1)
    for path in ("/query", "/select"):
        assert service.post(path, {"model_name": "m", "token_ids": [1] * 100}).status == 200
        reply = service.post(path, {"model_name": "m", "token_ids": [1] * 101})
        assert reply.status == 413 and "--max-tokens" in reply.json["error"]
    reserve(service, A)
    assert service.post("/select_and_reserve", {"model_name": "m", "token_ids": A}).status == 503
    with socket.create_connection(("127.0.0.1", service.port), timeout=30) as client:
        client.sendall(b"POST /query HTTP/1.1\r\nHost: test\r\nContent-Length: 4097\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_at_the_memory_limit_cold_blocks_are_forgotten_and_the_status_says_so(stage, engines):
    service = stage.serve("--max-index-bytes", "2MiB")
    engine = attach(service, "w", engines())
    for first in range(0, 300000, 2000):
        engine.send(stored(list(range(first, first + 2000)), list(range(4 * first, 4 * first + 8000))))
    eventually(lambda: workers(service)["w"]["ranks"][0]["batches"] == 150)
    assert "--max-index-bytes" in warnings(service)["trimmed"]["remedy"]
    assert metric(service, "kvatlas_worker_state", 'state="trimmed"') == 1
    assert 0 < metric(service, "kvatlas_worker_blocks") < 100000
