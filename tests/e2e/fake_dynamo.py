"""A broker, a service that reads Dynamo's events from it, and a client that speaks just enough NATS to publish."""

import json
import socket

from fake_engine import Watched, soon
from harness import eventually

SUBJECT = "namespace.dynamo.component.backend.endpoint.generate.kv-events"


class Dynamo(Watched):
    def __init__(self, stage, block_size=4, more_flags=()):
        self.broker = stage.nats()
        flags = ["--dynamo-subject", "namespace.dynamo.component.*.endpoint.*.kv-events", "--block-size", block_size]
        super().__init__(stage.serve("--nats", self.broker.url, "--model", "m", *flags, *more_flags), 7)
        self.client = socket.create_connection(("127.0.0.1", self.broker.port))
        self.client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client.sendall(b'CONNECT {"verbose": false}\r\n')
        self.markers = 0
        eventually(lambda: self._marker_scores(self._publish_marker()))

    def publish(self, message):
        data = message if isinstance(message, bytes) else json.dumps(message).encode()
        self.client.sendall(f"PUB {SUBJECT} {len(data)}\r\n".encode() + data + b"\r\n")

    def settle(self):
        """Returns once the service has applied all that the broker had been sent."""
        marker = self._publish_marker()
        soon(lambda: self._marker_scores(marker))

    def _publish_marker(self):
        self.markers += 1
        data = {"stored": {"blocks": [{"block_hash": self.markers, "tokens_hash": self.markers}]}}
        self.publish({"worker_id": "marker", "event": {"event_id": self.markers, "data": data}})
        return self.markers

    def _marker_scores(self, marker):
        replies = (self.service.post("/query_by_hash", {"model_name": "m", "block_hashes": [marker]}) for _ in range(3))
        return any(reply.json.get("scores") for reply in replies)
