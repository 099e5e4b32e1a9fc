"""An HTTP worker that records what it receives and answers as a test tells it to."""

import contextlib
import json
import ssl
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import free_port


@dataclass
class Received:
    method: str
    path: str
    headers: Message
    body: bytes
    client_port: int


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(Received(self.command, self.path, self.headers, self.body, self.client_address[1]))
        route = self.server.routes.get(self.path) or self.server.routes.get(self.path.partition("?")[0])
        route(self) if route else self.reply(200, {})

    do_GET = do_POST = do_OPTIONS = answer

    def reply(self, status, body, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.begin(status, [("Content-Type", "application/json"), ("Content-Length", len(body)), *headers])
        self.wfile.write(body)

    def begin(self, status=200, headers=(("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked"))):
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def hang_up(self):
        self.close_connection = True

    def wait_for_hang_up(self):
        self.rfile.read()
        self.hang_up()

    def log_message(self, *_):
        pass


class FakeWorker(ThreadingHTTPServer):
    """`routes` maps a path to a function of the Handler. Any other path gets 200 and {}."""

    request_queue_size = 256
    block_on_close = False

    def __init__(self, routes, certificate=None):
        super().__init__(("127.0.0.1", free_port()), Handler)
        self.routes = {"/tokenize": tokenize} | routes
        self.received = []
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def got(self, path):
        return [request for request in self.received if request.path == path]


def tokenize(handler):
    handler.reply(200, {"count": len(handler.body), "tokens": list(handler.body)})


def register(router, worker, url, model="m", headers=None, **fields):
    body = {"instance_id": worker, "model_name": model, "url": url, "block_size": 16} | fields
    reply = router.post("/register", body, headers=headers)
    assert reply.status == 201, reply.body


@pytest.fixture
def fake():
    """fake(router, name, routes, ...) starts a FakeWorker, and registers it unless `router` is None."""
    workers = []

    def start(router, name="w", routes=None, certificate=None, **fields):
        workers.append(FakeWorker(routes or {}, certificate))
        if router:
            register(router, name, workers[-1].url, **fields)
        return workers[-1]

    yield start
    for worker in workers:
        worker.shutdown()
        worker.server_close()
