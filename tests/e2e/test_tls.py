"""The listener with TLS, client certificates, and files that are renewed while the router runs."""

import contextlib
import json
import shutil
import socket
import ssl
import threading

import pytest
from certificates import Identity, certify
from harness import KVATLAS, connect, eventually, free_port, kvatlas, request
from service_api import active, complete, register, warnings, workers
from streams import Stream, metric

COMPLETIONS = "/v1/completions"
STREAMED = {"model": "m", "prompt": [1], "stream": True}


@pytest.fixture
def authority(tmp_path):
    return certify(tmp_path, "authority")


@pytest.fixture
def serve(stage, authority):
    identity = authority.issue("router")
    return lambda *flags, client=None: stage.serve(*identity.flags, *flags, tls=authority.client(client))


def holds_after_a_token(handler):
    handler.begin()
    handler.chunk(b"data: first\n\n")
    handler.wait_for_hang_up()


def name_shown_by(router):
    with contextlib.closing(connect(router.url, router.tls)) as connection:
        connection.connect()
        return connection.sock.getpeercert()["subject"][0][0][1]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_small_and_large_bodies_cross_one_connection_whole(serve, fake, version):
    router = serve()
    router.tls.maximum_version = version
    fake(router, routes={COMPLETIONS: lambda handler: handler.reply(200, handler.body)})
    with contextlib.closing(connect(router.url, router.tls)) as connection:
        for size in (1, 5000, 30_000_000, 1):
            body = json.dumps({"model": "m", "prompt": [1], "user": "u" * size}).encode()
            connection.request("POST", COMPLETIONS, body)
            assert connection.getresponse().read() == body
    assert router.stop() == 0


def test_pipelined_requests_are_answered_and_the_end_is_announced(serve, fake):
    router = serve()
    fake(router)
    body = json.dumps(STREAMED)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n"
    plain = socket.create_connection(("127.0.0.1", router.port))
    with router.tls.wrap_socket(plain, server_hostname="localhost", suppress_ragged_eofs=False) as client:
        for text in [f"{head}\r\n{body}"] * 200 + [f"{head}Connection: close\r\n\r\n{body}"]:
            client.sendall(text.encode())
        assert client.makefile("rb").read().count(b"HTTP/1.1 200") == 201


@pytest.mark.parametrize("says_goodbye", [False, True])
def test_a_client_that_leaves_a_silent_stream_frees_its_worker(serve, fake, says_goodbye):
    router = serve()
    fake(router, routes={COMPLETIONS: holds_after_a_token})
    with Stream(router, COMPLETIONS, STREAMED) as stream:
        stream.read_until(b"first")
        assert active(router) == {"w": 1}
        if says_goodbye:
            # The socket stays open, as it does while an asyncio client waits for the server's goodbye.
            stream.socket.setblocking(False)
            with contextlib.suppress(ssl.SSLWantReadError):
                stream.socket.unwrap()
        else:
            stream.close()
        eventually(lambda: active(router) == {"w": 0})
    assert metric(router, "kvatlas_proxy_hang_ups_total") == 1


def test_clients_that_do_not_speak_tls_are_told_or_dropped(serve):
    router = serve("--client-timeout", "200ms")
    reply = request("GET", f"http://127.0.0.1:{router.port}/health")
    assert reply.status == 400 and "HTTPS" in reply.json["error"]
    for start in (b"", b"\x16\x03\x01\x10", b"\x16" + b"\xff" * 5000):
        with socket.create_connection(("127.0.0.1", router.port), timeout=30) as client:
            client.sendall(start)
            with contextlib.suppress(ConnectionResetError):
                assert b"HTTP" not in client.makefile("rb").read()
    eventually(lambda: metric(router, "kvatlas_http_connections") == 1)


def test_a_client_authority_closes_all_but_the_probes(serve, authority, tmp_path):
    client = authority.issue("client")
    router = serve("--tls-client-ca-file", authority.cert, client=client)
    register(router, "w")
    nobody = authority.client()
    statuses = {path: router.get(path, tls=nobody).status for path in ("/health", "/ready", "/metrics", "/v1/models")}
    assert statuses == {"/health": 200, "/ready": 200, "/metrics": 403, "/v1/models": 403}
    with pytest.raises((ssl.SSLError, ConnectionError)):
        router.get("/health", tls=authority.client(certify(tmp_path, "stranger")))

    trust = ["--url", router.url, "--tls-ca-file", authority.cert]
    assert "not trusted" in kvatlas("status", "--url", router.url).stderr
    assert "wants a client certificate" in kvatlas("status", *trust).stderr
    assert kvatlas("status", *trust, *client.flags).returncode == 0
    assert "is drained" in kvatlas("drain", "w", *trust, *client.flags).stdout


def test_replicas_show_each_other_their_certificates(serve, authority):
    flags = ["--tls-client-ca-file", authority.cert, "--engine-ca-file", authority.cert]
    first = serve(*flags, client=authority.issue("client"))
    second = serve(*flags, "--peers", first.url, client=authority.issue("client"))
    for router in (first, second):
        register(router, "w")
    assert second.post("/drain", {"instance_id": "w"}).json["uncounted_peers"] == []
    assert workers(first)["w"]["drained"]


def test_a_renewed_certificate_serves_new_connections_and_cuts_no_stream(stage, fake, authority, tmp_path):
    files = authority.issue("old")
    router = stage.serve(*files.flags, tls=authority.client())
    release = threading.Event()

    def pauses(handler):
        handler.begin()
        handler.chunk(b"data: first\n\n")
        release.wait(60)
        handler.chunk(b"data: last\n\n")
        handler.chunk(b"")

    fake(router, routes={COMPLETIONS: pauses})
    with Stream(router, COMPLETIONS, STREAMED) as stream:
        stream.read_until(b"first")
        intermediate = authority.issue("intermediate")
        new = intermediate.issue("new")
        files.cert.write_text(new.cert.read_text() + intermediate.cert.read_text())
        eventually(lambda: "with the key in" in warnings(router).get("reload_failed", {}).get("cause", ""))
        assert name_shown_by(router) == "old"
        shutil.copy(new.key, files.key)
        eventually(lambda: name_shown_by(router) == "new" and "reload_failed" not in warnings(router))
        release.set()
        stream.read_until(b"last")


def test_a_renewed_authority_of_the_workers_is_picked_up(stage, fake, authority, tmp_path):
    trusted = tmp_path / "trusted.crt"
    shutil.copy(certify(tmp_path, "former").cert, trusted)
    router = stage.serve("--engine-ca-file", trusted)
    worker = authority.issue("worker")
    fake(router, certificate=(worker.cert, worker.key))
    eventually(lambda: "unhealthy" in warnings(router))
    shutil.copy(authority.cert, trusted)
    eventually(lambda: workers(router)["w"]["healthy"])
    complete(router, [1])


def test_a_renewed_token_needs_no_signal_and_a_piped_one_stays(stage, tmp_path):
    token, port = tmp_path / "token", free_port()
    token.write_text("old")
    command = 'exec "$0" serve --listen "$1" --token-file "$2" --proxy-token-file <(echo piped)'
    router = stage.start("bash", "-c", command, KVATLAS, f"127.0.0.1:{port}", token, port=port)
    token.write_text("new\n")
    eventually(lambda: router.get("/status", headers={"Authorization": "Bearer old"}).status == 401)
    assert b"reload_failed" not in router.get("/status", headers={"Authorization": "Bearer new"}).body
    assert router.get("/v1/models", headers={"Authorization": "Bearer piped"}).status == 200


def test_files_as_windows_saves_them_are_read(stage, authority):
    identity = authority.issue("router")
    for path in (identity.cert, identity.key):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert name_shown_by(stage.serve(*identity.flags, tls=authority.client())) == "router"


def test_bad_files_are_named_at_the_start(authority, tmp_path):
    good, other = authority.issue("good"), authority.issue("other")
    cut = tmp_path / "cut.crt"
    cut.write_text(good.cert.read_text() + authority.cert.read_text()[:200])
    for flags, words in (
        (good.flags[:2], "need each other"),
        (["--tls-client-ca-file", authority.cert], "needs --tls-cert-file"),
        (Identity(good.cert, other.key).flags, f"with the key in {other.key}"),
        (Identity(good.key, good.key).flags, f"PEM certificates from {good.key}"),
        (Identity(good.cert, good.cert).flags, f"PEM key from {good.cert}"),
        (Identity(cut, good.key).flags, f"PEM certificates from {cut}"),
        (Identity(tmp_path / "missing", good.key).flags, "missing"),
        ([*good.flags, "--tls-client-ca-file", good.key], f"PEM certificates from {good.key}"),
    ):
        result = kvatlas("serve", "--listen", "127.0.0.1:0", *flags)
        assert result.returncode == 2 and words in result.stderr, result.stderr
