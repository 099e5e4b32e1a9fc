"""An engine's side of the KV event protocol on real ZMQ sockets, with the faults that real ones have."""

import threading
import time

import msgpack
import zmq
from harness import KVATLAS, eventually, free_port

END_OF_REPLAY = b"\xff" * 8
STORED_FIELDS = (
    *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name"),
    *("extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
)
REMOVED_FIELDS = ("block_hashes", "medium", "group_idx")
CLEARED = {"type": "AllBlocksCleared"}
A, B, C, D = ([first, first + 1, first + 2, first + 3] for first in (1, 300, 70000, 9))


def stored(names, tokens, parent=None, **fields):
    event = {"type": "BlockStored", "block_hashes": names, "parent_block_hash": parent, "token_ids": tokens}
    return event | {"block_size": 4, "lora_id": None, "medium": "GPU"} | fields


def removed(*names, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(names), "medium": "GPU"} | fields


def as_array(event, length=None):
    fields = {"BlockStored": STORED_FIELDS, "BlockRemoved": REMOVED_FIELDS}.get(event["type"], ())
    return [event["type"], *map(event.get, fields)][:length]


def local_endpoint(host="127.0.0.1"):
    return f"tcp://{host}:{free_port()}"


class FakeEngine:
    """Binds its event socket, unless it is to `dial` one. `tamper` may rewrite each replay's list of messages."""

    def __init__(
        self, dial=None, topic="", rank=0, replay=True, buffer_steps=10000, topic_in_replay=False, host="127.0.0.1"
    ):
        self.endpoint, self.dials = dial or local_endpoint(host), bool(dial)
        self.replay_endpoint = local_endpoint(host) if replay else None
        self.topic, self.rank, self.buffer_steps = topic.encode(), rank, buffer_steps
        self.topic_in_replay = topic_in_replay
        self.tamper = lambda messages: messages
        self.requests = []
        self.start()

    def start(self):
        self.sequence, self.buffer, self.running = 0, [], True
        self.context = zmq.Context()
        self.context.linger = 0
        self.context.ipv6 = "[" in self.endpoint
        self.events = self.context.socket(zmq.XPUB)
        self.events.setsockopt(zmq.XPUB_VERBOSE, 1)
        self.events.sndhwm = 100000
        (self.events.connect if self.dials else self.events.bind)(self.endpoint)
        self.thread = threading.Thread(target=self._serve_replays, daemon=True)
        self.thread.start()

    def stop(self):
        self.running = False
        self.thread.join()
        self.context.destroy()

    def _serve_replays(self):
        if not self.replay_endpoint:
            return
        with self.context.socket(zmq.ROUTER) as router:
            router.bind(self.replay_endpoint)
            while self.running:
                if not router.poll(10):
                    continue
                client, _, start = router.recv_multipart()
                batches = [batch for batch in self.buffer[-self.buffer_steps :] if batch[0] >= start]
                self.requests.append(int.from_bytes(start, "big"))
                for sequence, payload in self.tamper([*batches, (END_OF_REPLAY, b"")]):
                    topic = [self.topic if payload else b""] if self.topic_in_replay else []
                    router.send_multipart([client, b"", *topic, sequence, payload], copy=False)

    def await_subscriber(self):
        while True:
            assert self.events.poll(30000), "nothing subscribed"
            if self.events.recv().startswith(b"\x01"):
                return self

    def send_payload(self, payload, lost=False):
        batch = (self.sequence.to_bytes(8, "big"), payload)
        self.sequence += 1
        self.buffer.append(batch)
        if not lost:
            self.events.send_multipart([self.topic, *batch], copy=False)

    def send(self, *events, lost=False):
        self.send_payload(msgpack.packb([time.time(), events, self.rank]), lost)


class Watched:
    """One worker of model "m", as a service sees it."""

    def __init__(self, service, worker="w"):
        self.service, self.worker = service, str(worker)

    def register(self, source, **fields):
        body = {"instance_id": self.worker, "model_name": "m", "endpoint": source.endpoint, "bind": source.dials}
        if source.replay_endpoint:
            body["replay_endpoint"] = source.replay_endpoint
        reply = self.service.post("/register", body | fields)
        assert reply.status == 201, reply.body
        return self

    def match(self, tokens, **fields):
        reply = self.service.post("/query", {"model_name": "m", "token_ids": tokens} | fields)
        assert reply.status in (200, 404), reply.body
        return reply.json.get("instances", {}).get(self.worker, {})

    def tiers(self, tokens, **fields):
        match = self.match(tokens, **fields)
        return tuple(match.get(tier, 0) for tier in ("gpu", "cpu", "disk"))

    def score(self, tokens, **fields):
        return self.tiers(tokens, **fields)[0]

    def ranks(self):
        workers = self.service.get("/workers").json
        return [rank for worker in workers if str(worker["instance_id"]) == self.worker for rank in worker["ranks"]]

    def status(self):
        return next(iter(self.ranks()), {})

    def problems(self):
        return " ".join(f"{each['cause']}; {each['remedy']}" for each in self.status().get("problems", []))

    def until(self, tokens, score, state=None):
        eventually(lambda: self.score(tokens) == score and (state is None or self.status().get("state") == state))


def start_relay(stage, broker, source, *flags, worker="w"):
    command = ["relay", "--nats", broker.url, "--worker", worker, "--model", "m", "--endpoint", source.endpoint, *flags]
    command += ["--bind"] if source.dials else []
    command += ["--replay-endpoint", source.replay_endpoint] if source.replay_endpoint else []
    return stage.start(KVATLAS, *command, env={"XDG_STATE_HOME": str(stage.folder / "state")})


def predicted_hit(matched_tokens, request, block_size=16):
    """An engine computes at least the last token, and so its whole block."""
    return min(matched_tokens, (len(request["token_ids"]) - 1) // block_size * block_size)


def query_of(request):
    return {"tokens": request["token_ids"]} | {key: request.get(key) for key in ("lora_name", "cache_salt")}


def soon(condition):
    """As eventually(), without its pauses, of which a recording would need hundreds."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
