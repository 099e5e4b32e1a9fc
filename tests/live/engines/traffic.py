"""Requests that share prefixes, and recordings of what an engine made of them."""

import base64
import gzip
import json
import os
import random

import zmq
from fake_engine import END_OF_REPLAY
from harness import ROOT


def requests(count, salts=(None,), adapters=(None,), seed=1):
    """New prompts, repeats, continuations and branches, with many that end on a block's edge."""
    rng = random.Random(seed)
    earlier = []
    for _ in range(count):
        request = {"token_ids": [], "cache_salt": rng.choice(salts), "lora_name": rng.choice(adapters)}
        if earlier and rng.random() < 0.7:
            old = rng.choice(earlier[-8:] if rng.random() < 0.7 else earlier)
            request = dict(old) if rng.random() < 0.75 else request
            request["token_ids"] = old["token_ids"][: rng.choice([160, 160, rng.randrange(1, 160)])]
        length = len(request["token_ids"])
        more = rng.choice([0, -length % 16, rng.randrange(1, 60)]) if length else rng.randrange(1, 100)
        fresh = [rng.randrange(2, rng.choice([100, 250, 60000, 70000])) for _ in range(more)]
        earlier.append(request | {"token_ids": request["token_ids"] + fresh})
        yield {"kind": "request", **earlier[-1]}


def replayed(endpoint, first=0):
    """The payloads that an engine's replay socket gives, from this sequence number on."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30000
        dealer.connect(endpoint)
        dealer.send_multipart([b"", first.to_bytes(8, "big")])
        payloads = []
        while (frames := dealer.recv_multipart())[-2] != END_OF_REPLAY:
            assert int.from_bytes(frames[-2], "big") == first + len(payloads)
            payloads.append(frames[-1])
        return payloads


def record_of(kind, payload):
    return {"kind": kind, "payload_b64": base64.b64encode(payload).decode()}


def save(name, records):
    if os.environ.get("KVATLAS_RECORD"):
        text = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
        (ROOT / f"tests/data/engines/{name}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def save_frames(name, served, payloads):
    """`served` has each request with the number of batches that came before it."""
    records, done = [], 0
    for request, batches in served:
        records += [*(record_of("frames", payload) for payload in payloads[done:batches]), request]
        done = batches
    save(name, records)


def report(line):
    """Shows a result, though pytest captures what is printed."""
    os.write(1, f"\n{line}\n".encode())
