"""The router goes on serving when its clients, its files or the readers of its logs misbehave."""

import contextlib
import signal
import socket
import subprocess
import threading

import pytest
from harness import KVATLAS, eventually, free_port, kvatlas, request
from service_api import complete, register, warnings, workers
from streams import Stream, metric


def connect(service, sent=b""):
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=30)
    connection.sendall(sent)
    return connection


def test_silence_ends_an_upload_however_much_it_has_sent(stage):
    service, size = stage.serve("--client-timeout", "1s"), 16 << 20
    with connect(service, b"POST /query HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (size + 1) + b" " * size) as upload:
        assert upload.recv(99).startswith(b"HTTP/1.1 408")
    eventually(lambda: metric(service, "kvatlas_http_buffered_bytes") == 0)


@pytest.mark.parametrize("used", [False, True])
def test_idle_connections_give_way(stage, used):
    service = stage.serve("--max-connections", 4, "--threads", 3)
    with contextlib.ExitStack() as idle:
        for _ in range(300):
            connection = idle.enter_context(connect(service, b"GET /health HTTP/1.1\r\n\r\n" * used))
            assert not used or connection.recv(999).startswith(b"HTTP/1.1 200")
        eventually(lambda: service.get("/health").status == 200, timeout=4)
        eventually(lambda: metric(service, "kvatlas_http_connections") <= 5)
    assert service.stop() == 0


def test_scrapes_are_dropped_with_their_clients(stage):
    service = stage.serve()
    for worker in ("a", "b"):
        service.post("/workers", {"worker_id": worker, "model_name": "m", "data_parallel_size": 1000})
    for _ in range(200):
        connect(service, b"GET /metrics HTTP/1.1\r\n\r\n").close()
    assert service.get("/status").status == 200
    eventually(lambda: metric(service, "kvatlas_http_requests_total", 'route="/metrics",status="4xx"') > 100)


@contextlib.contextmanager
def unread_service(*flags):
    """A router whose output goes to pipes that nobody reads."""
    port = free_port()
    command = [KVATLAS, "serve", "--listen", f"127.0.0.1:{port}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            assert b"serving on" in child.stderr.readline()
            yield child, f"http://127.0.0.1:{port}"
        finally:
            child.kill()


def log_many_lines(url, ranks):
    body = {"worker_id": "w" * 400, "model_name": "m", "data_parallel_size": ranks}
    assert request("POST", url + "/workers", body).status == 201


def test_lines_are_dropped_and_counted_while_nobody_reads_them():
    with unread_service("--decision-log", "-") as (child, url):
        log_many_lines(url, 500)
        for _ in range(200):
            assert request("POST", url + "/select_and_reserve", {"model_name": "m", "token_ids": [1]}).status == 200
        assert request("GET", url + "/health").status == 200
        assert b"\nkvatlas_dropped_log_lines_total 0\n" not in request("GET", url + "/metrics").body
        child.terminate()
        assert child.wait(30) == 0


def test_lines_that_had_to_wait_are_written_by_the_exit():
    with unread_service() as (child, url):
        log_many_lines(url, 200)
        child.terminate()
        log = child.stderr.read()
        assert log.count(b"registered") == 200 and b"stopping" in log


@pytest.mark.parametrize(
    "text",
    ["", "# nothing\n", "a." * 100_000 + "a = 1", "[" + '"a,".' * 100_000 + "a]", "a = {" + "b ." * 100_000 + "b = 1}"],
    ids=["empty", "comment", "key", "table", "inline"],
)
def test_an_empty_or_bottomless_file_changes_nothing(stage, tmp_path, text):
    config, name = tmp_path / "kvatlas.toml", "w" + ".w" * 30
    config.write_text(f"model = 'm' # it's {'.' * 30}\n[[workers]]\ninstance_id = '''{name}'''\n")
    service = stage.serve("--config", config)
    config.write_text(text)
    eventually(lambda: "bad_config" in warnings(service))
    assert set(workers(service)) == {name}
    config.write_text("workers = []")
    eventually(lambda: not workers(service))


def test_sighup_reopens_logs_and_rereads_tokens_without_cutting_a_stream(stage, fake, tmp_path):
    def slow(handler):
        handler.begin()
        handler.chunk(b"data: first\n\n")
        release.wait(60)
        handler.chunk(b"data: last\n\n")
        handler.chunk(b"")

    release, key = threading.Event(), tmp_path / "key"
    key.write_text("old")
    worker = fake(None, routes={"/v1/chat/completions": slow})
    logs = [tmp_path / "decisions", tmp_path / "trace"]
    flags = ["--model", "m", "--workers", f"w={worker.url}", "--block-size", 16, "--health-interval", "50ms"]
    flags += ["--decision-log", logs[0], "--trace-out", logs[1], "--token-file", key, "--engine-api-key-file", key]
    service = stage.serve(*flags)
    guarded = stage.serve("--proxy-token-file", key)

    def status_with(token, server=service, path="/status"):
        return server.get(path, headers={"Authorization": f"Bearer {token}"})

    with Stream(service, "/v1/chat/completions", {"model": "m", "messages": [], "stream": True}) as stream:
        stream.read_until(b"first")
        for log in logs:
            log.rename(log.with_suffix(".1"))
        key.write_text("new")
        service.signal(signal.SIGHUP)
        guarded.signal(signal.SIGHUP)
        eventually(lambda: status_with("new").status == status_with("new", guarded, "/v1/models").status == 200)
        release.set()
        stream.read_until(b"last")
    assert status_with("old").status == status_with("old", guarded, "/v1/models").status == 401
    eventually(lambda: worker.got("/health")[-1].headers["Authorization"] == "Bearer new")
    complete(service, list(range(40)))
    eventually(lambda: all(log.read_text() for log in logs))

    key.write_text("")
    service.signal(signal.SIGHUP)
    eventually(lambda: b"reload_failed" in status_with("new").body)
    assert service.get("/status").status == 401


def test_control_characters_in_names_are_escaped(stage):
    service, name = stage.serve(), "é\x9b2J\x1b[2J\x7f\x85"
    register(service, name, model_name=name)
    outputs = [kvatlas("status", "--url", service.url, *flags).stdout for flags in ([], ["--json"])]
    outputs += [kvatlas("drain", worker, "--url", service.url) for worker in (name, name + "x")]
    outputs[2:] = [result.stdout + result.stderr for result in outputs[2:]]
    outputs += [kvatlas("serve", "--policy", name).stderr, service.log]
    outputs += [service.post("/v1/completions", {"model": name + "x", "prompt": [1]}).json["error"]["message"]]
    for text in outputs:
        assert "é" in text and not set(text) & set("\x9b\x1b\x7f\x85"), text
    assert set(workers(service)) == {name}
