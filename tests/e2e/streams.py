"""A client that reads a reply at its own pace, and can hang up."""

import json
import socket


class Stream:
    def __init__(self, server, path, body):
        body = json.dumps(body).encode()
        self.received = b""
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        if server.tls:
            self.socket = server.tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        self.socket.sendall(head.encode() + body)

    def read_until(self, marker):
        """Returns what has arrived; with None for a marker, all of it up to the connection's end."""
        while marker is None or marker not in self.received:
            piece = self.socket.recv(1 << 20)
            if not piece:
                assert marker is None, f"closed before {marker!r}, after {self.received[-300:]!r}"
                break
            self.received += piece
        return self.received

    def header(self, name):
        head = self.read_until(b"\r\n\r\n").split(b"\r\n\r\n")[0].decode()
        return next(line.split(": ", 1)[1] for line in head.splitlines() if line.startswith(name + ":"))

    def close(self):
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def usage_of(reply):
    """The usage in the last chunk of a stream, which must be whole."""
    assert reply.status == 200 and reply.body.endswith(b"data: [DONE]\n\n"), (reply.status, reply.body[-300:])
    return json.loads(reply.body.split(b"data: ")[-2])["usage"]


def metric(server, name, label="", **options):
    """The sum of a metric's samples, or of those with this text among their labels."""
    lines = server.get("/metrics", **options).body.decode().splitlines()
    samples = [line for line in lines if line.startswith((name + "{", name + " ")) and label in line]
    return sum(float(sample.rsplit(" ", 1)[1]) for sample in samples)
