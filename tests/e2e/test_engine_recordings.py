"""Streams that real engines sent, with the hits that they reported. The checks in tests/live/ record them."""

import base64
import gzip
import json

import pytest
from fake_dynamo import Dynamo
from fake_engine import Watched, predicted_hit, query_of, soon, start_relay, stored
from harness import ROOT, data_set

RECORDINGS = ROOT / "tests/data/engines"


def read(name):
    return [json.loads(line) for line in gzip.decompress((RECORDINGS / f"{name}.jsonl.gz").read_bytes()).splitlines()]


def count_hits(stage, engine, route, kind, records):
    """Checks every request's prediction, and returns how many requests there were and how many of them hit."""
    if route == "relay":
        broker = stage.nats()
        worker = Watched(stage.serve("--nats", broker.url))
        start_relay(stage, broker, engine, "--engine", kind)
    else:
        worker = Watched(stage.serve()).register(engine, engine=kind)
    engine.await_subscriber()
    hits = []
    for record in records:
        if record["kind"] == "frames":
            engine.send_payload(base64.b64decode(record["payload_b64"]))
            continue
        # Once this block scores, every earlier batch has been applied.
        marker = [2**32 - 1, len(hits)] * 8
        engine.send(stored([len(hits)], marker, block_size=16))
        soon(lambda marker=marker: worker.score(marker))
        expected = record.get("predicted_tokens", record["cached_tokens"])
        assert predicted_hit(worker.score(**query_of(record)), record) == expected, f"request {len(hits)}"
        hits.append(expected > 0)
    soon(lambda: worker.status()["state"] == "exact")
    return len(hits), sum(hits)


@pytest.mark.parametrize("route", ["serve", "relay"])
def test_every_request_of_the_vllm_capture_is_predicted_exactly(stage, engines, route):
    records = map(json.loads, data_set("vllm-0.10.2-capture.jsonl").read_text().splitlines())
    assert count_hits(stage, engines(replay=False), route, "vllm", records)[0] == 725


@pytest.mark.parametrize(
    "name",
    [
        "vllm-0.10.2",
        "vllm-0.35.0",
        "vllm-0.35.0-bytes",
        "vllm-0.35.0-hybrid",
        "sglang-1.0.1",
        "sglang-1.0.1-dynamo",
        "sglang-1.0.1-eagle",
    ],
)
def test_a_recorded_engine_is_predicted(stage, engines, name):
    requests, hits = count_hits(stage, engines(replay=False), "serve", name.split("-")[0], read(name))
    assert requests > hits > requests / 4


def test_recorded_dynamo_workers_are_predicted_exactly(stage):
    dynamo, hits = Dynamo(stage, block_size=16), 0
    for record in read("dynamo-1.6.1"):
        if record["kind"] == "message":
            dynamo.publish(base64.b64decode(record["payload_b64"]))
            continue
        dynamo.settle()
        worker = Watched(dynamo.service, record["worker"])
        assert predicted_hit(worker.score(**query_of(record)), record) == record["cached_tokens"]
        hits += record["cached_tokens"] > 0
    assert hits > 20
    assert worker.status()["state"] == "exact"
