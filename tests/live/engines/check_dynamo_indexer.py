"""Runs `python -m dynamo.indexer` beside kvatlas on one stream. Every difference must be one of those named here, and
docs/engines/dynamo.md explains each."""

import base64
import gzip
import json
import os
import time

import pytest
import traffic
from fake_engine import CLEARED, A, B, C, FakeEngine, Watched, predicted_hit, removed, soon, stored
from harness import ROOT, eventually, free_port

HOST = {"medium": "CPU"}
# The events, and further fields of a query for A B C.
CASES = {
    "a chain": ([stored([1, 2], A + B), stored([3], C, parent=2)], {}),
    "signed hashes": ([stored([-(2**62), -(2**61)], A + B), removed(-(2**61))], {}),
    "a clear": ([stored([1], A), CLEARED], {}),
    "an adapter": ([stored([1, 2], A + B, lora_name="fr")], {"lora_name": "fr"}),
    "another adapter": ([stored([1, 2], A + B, lora_name="fr")], {}),
    "a salt": ([stored([1, 2], A + B, cache_salt="s")], {"cache_salt": "s"}),
    "a salt in extra_keys": ([stored([1], A, extra_keys=[["s"]]), stored([2], B, parent=1)], {"cache_salt": "s"}),
    "no salt for a salted chain": ([stored([1], A, extra_keys=[["s"]])], {}),
    "lower tiers": ([stored([1], A), stored([2], B, parent=1, **HOST), stored([3], C, parent=2, medium="DISK")], {}),
    "an inner removal": ([stored([1, 2, 3], A + B + C), removed(2)], {}),
    "an unknown hash in a removal": ([stored([1, 2], A + B), removed(9, 2)], {}),
    "a sliding-window group": ([stored([1], A, group_idx=1, kv_cache_spec_kind="sliding_window")], {}),
    "two copies, one removed": ([stored([1], A), stored([1], A), removed(1)], {}),
    "an inner block stored again": ([stored([1, 2, 3], A + B + C), removed(2), stored([2], B, parent=1)], {}),
    "a parent that comes late": ([stored([3], C, parent=2), stored([1, 2], A + B)], {}),
    "an offload by hash alone": ([stored([1], A), stored([1], [], block_size=0, **HOST), removed(1)], {}),
    "a larger offloaded block": ([stored([2], A + B, block_size=8, **HOST)], {}),
    "an adapter without a name": ([stored([1], A, lora_id=1)], {}),
    "new hashes after a clear": ([stored([1, 2], A + B), CLEARED, stored([5, 6], A + B), removed(6)], {}),
    "token pairs": ([stored([1], list(zip(A, [*A[1:], B[0]], strict=True)))], {}),
}
# The (gpu, cpu, disk) of kvatlas and of Dynamo.
DIFFERENCES = {
    "a salt in extra_keys": ((8, 8, 8), (0, 0, 0)),
    "no salt for a salted chain": ((0, 0, 0), (4, 4, 4)),
    "two copies, one removed": ((4, 4, 4), (0, 0, 0)),
    "an inner block stored again": ((12, 12, 12), (8, 8, 8)),
    "a parent that comes late": ((12, 12, 12), (8, 8, 8)),
    "an offload by hash alone": ((0, 4, 4), (0, 0, 0)),
    "a larger offloaded block": ((0, 8, 8), (0, 0, 0)),
    "an adapter without a name": ((0, 0, 0), (4, 4, 4)),
    "token pairs": ((4, 4, 4), (0, 0, 0)),
    "new hashes after a clear": ((4, 4, 4), (8, 8, 8)),
}


class Pair:
    def __init__(self, stage, block_size, **ours):
        port = free_port()
        theirs = stage.start(os.environ["KVATLAS_DYNAMO_PYTHON"], "-m", "dynamo.indexer", "--port", port, port=port)
        self.engine, self.block_size, self.markers = FakeEngine(replay=False), block_size, 0
        self.workers = [Watched(stage.serve(), 7), Watched(theirs, 7)]
        for worker, fields in zip(self.workers, [ours, {}], strict=True):
            worker.register(self.engine, instance_id=7, block_size=block_size, **fields)
            self.engine.await_subscriber()

    def settle(self):
        self.markers += 1
        marker = [2**32 - 1, self.markers] * (self.block_size // 2)
        self.engine.send(stored([10**6 + self.markers], marker, block_size=self.block_size))
        soon(lambda: all(worker.score(marker) for worker in self.workers))

    def both(self, method, path, body=None):
        return [getattr(worker.service, method)(path, **({"body": body} if body else {})) for worker in self.workers]


def has_all_of(ours, theirs):
    """Whether a client that reads `theirs` finds the same in `ours`."""
    if isinstance(theirs, dict):
        return isinstance(ours, dict) and all(key in ours and has_all_of(ours[key], theirs[key]) for key in theirs)
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(has_all_of, ours, theirs))
    return ours == theirs


def test_replies_differ_only_where_explained(stage):
    differences = {}
    for name, (events, query) in CASES.items():
        pair = Pair(stage, 4)
        pair.engine.send(*events)
        pair.settle()
        time.sleep(0.5)  # Dynamo applies lower tiers on other threads than the marker
        ours, theirs = (
            reply.json for reply in pair.both("post", "/query", {"model_name": "m", "token_ids": A + B + C} | query)
        )
        tiers = tuple(worker.tiers(A + B + C, **query) for worker in pair.workers)
        if tiers[0] != tiers[1] or not has_all_of(ours, theirs):
            differences[name] = tiers
        pair.engine.stop()
    traffic.report(f"{len(CASES) - len(differences)} of {len(CASES)} cases agree")
    assert differences == DIFFERENCES


def test_a_client_finds_the_same_fields_and_statuses(stage):
    pair = Pair(stage, 4)
    pair.engine.send(stored([1], A))
    pair.settle()
    eventually(lambda: all(reply.json[0]["status"] == "active" for reply in pair.both("get", "/workers")))
    peer, other = {"url": f"http://127.0.0.1:{free_port()}"}, {"instance_id": 8, "model_name": "m"}
    differences = []
    for method, path, body in [
        ("get", "/workers", None),
        ("get", "/workers?model_name=other", None),
        ("post", "/query_by_hash", {"model_name": "m", "block_hashes": [-3803038269031200164]}),
        ("post", "/query", {"model_name": "m", "token_ids": []}),
        ("post", "/query", {"model_name": "other", "token_ids": A}),
        ("post", "/query", {"model_name": "m", "routing_group": "other", "token_ids": A}),
        ("post", "/register", other | {"endpoint": "nonsense", "block_size": 4}),
        ("post", "/register", other | {"endpoint": pair.engine.endpoint, "block_size": 8}),
        ("post", "/register_peer", peer),
        ("get", "/peers", None),
        ("post", "/deregister_peer", peer),
        ("post", "/deregister_peer", peer),
        ("post", "/unregister", other),
        ("post", "/unregister", other | {"instance_id": 7}),
        ("get", "/workers", None),
    ]:
        ours, theirs = pair.both(method, path, body)
        if ours.status != theirs.status or not (
            ours.json.get("error") if theirs.status >= 400 else has_all_of(ours.json, theirs.json)
        ):
            differences.append((path, body, ours.status, ours.body, theirs.status, theirs.body))
    assert not differences, differences


@pytest.mark.parametrize("name", ["vllm-0.10.2", "vllm-0.35.0", "sglang-1.0.1"])
def test_both_predict_a_recorded_engine(stage, name):
    pair, right, requests = Pair(stage, 16, engine=name.split("-")[0]), [0, 0], 0
    for line in gzip.decompress((ROOT / f"tests/data/engines/{name}.jsonl.gz").read_bytes()).splitlines():
        record = json.loads(line)
        if record["kind"] == "frames":
            pair.engine.send_payload(base64.b64decode(record["payload_b64"]))
            continue
        pair.settle()
        requests += 1
        for side, worker in enumerate(pair.workers):
            score = worker.score(record["token_ids"], lora_name=record["lora_name"], cache_salt=record["cache_salt"])
            right[side] += predicted_hit(score, record) == record["cached_tokens"]
    traffic.report(
        f"{name}: of {requests} requests, kvatlas predicts {right[0]} exactly and Dynamo's indexer {right[1]}"
    )
    assert right[0] == requests
