"""Less common forms of HTTP requests."""

import gzip
import socket

import pytest
from harness import request

PREFLIGHT = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
BODY = b'{"model": "m", "prompt": [1]}'


def exchange(router, head):
    with socket.create_connection(("127.0.0.1", router.port), timeout=30) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(BODY)}\r\n\r\n".encode() + BODY)
        return connection.makefile("rb").read()


def test_a_preflight_gets_the_engines_answer_without_the_token_and_is_not_routed(stage, fake):
    router = stage.serve(env={"KVATLAS_PROXY_TOKEN": "front", "KVATLAS_ENGINE_API_KEY": "back"})
    url = router.url + "/v1/chat/completions"
    assert request("OPTIONS", url, headers=PREFLIGHT).status == 503
    allow = [("Access-Control-Allow-Origin", "http://app.test")]
    worker = fake(router, routes={"/v1/chat/completions": lambda handler: handler.reply(200, b"OK", allow)})
    reply = request("OPTIONS", url, headers=PREFLIGHT | {"Cookie": "c"})
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "http://app.test")

    assert request("OPTIONS", url, BODY, PREFLIGHT).status == request("OPTIONS", url).status == 401
    assert request("OPTIONS", router.url + "/v1/load_lora_adapter", headers=PREFLIGHT).status == 401
    (got,) = worker.got("/v1/chat/completions")
    assert (got.method, got.body, got.headers["Origin"]) == ("OPTIONS", b"", "http://app.test")
    assert "Authorization" not in got.headers and "Cookie" not in got.headers
    assert router.get("/status").json["traffic"]["requests"] == 0


def test_an_absolute_target_is_served_and_every_connection_line_counts(stage, fake):
    router = stage.serve()
    worker = fake(router)
    headers = "Connection: x-a\r\nConnection: X-B, close\r\nx-a: 1\r\nx-b: 2\r\nx-c: 3"
    assert exchange(router, f"POST {router.url}/v1/completions?q HTTP/1.1\r\n{headers}").startswith(b"HTTP/1.1 200")
    (got,) = worker.got("/v1/completions?q")
    assert [name in got.headers for name in ("x-a", "x-b", "x-c")] == [False, False, True]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/embeddings", "/query", "/register"])
def test_a_compressed_body_gets_415(stage, path):
    reply = stage.serve().post(path, gzip.compress(BODY), headers={"Content-Encoding": "GZIP"})
    assert reply.status == 415 and b"uncompressed" in reply.body
