"""Dynamo's RouterEvents on NATS."""

import json

import msgpack
import pytest
from fake_dynamo import Dynamo
from fake_engine import Watched
from harness import ROOT, eventually
from service_api import complete, register, scores, select

TOKENS = list(range(1, 13))
# Dynamo's own test vectors for blocks of 4 of those tokens.
LOCALS = [14643705804678351452, 16777012769546811212, 483935686894639516]
NAMES = [14643705804678351452, 4945711292740353085, 12583592247330656132]


def store(first, last):
    blocks = [{"block_hash": NAMES[i], "tokens_hash": LOCALS[i], "mm_extra_info": None} for i in range(first, last)]
    return {"stored": {"parent_hash": NAMES[first - 1] if first else None, "blocks": blocks}}


def remove(index):
    return {"removed": {"block_hashes": [NAMES[index]]}}


def event(event_id, data, worker=7, rank=0, **fields):
    return {"worker_id": worker, "event": {"event_id": event_id, "data": data, "dp_rank": rank}} | fields


def envelope(payload, publisher=1):
    head = {"publisher_id": publisher, "sequence": 5, "published_at": 1700000000000, "topic": "kv-events"}
    return msgpack.packb(head | {"payload": msgpack.packb(payload)})


@pytest.fixture
def dynamo(stage):
    dynamo = Dynamo(stage)
    yield dynamo
    dynamo.client.close()


def test_every_encoding_scores_the_same(dynamo):
    encodings = {
        1: lambda events: events,
        2**64 - 1: lambda events: [events],
        -3: lambda events: [b"\xef\xbb\xbf" + json.dumps(events, indent=1).replace("\n", "\r\n").encode()],
        "gpu-4": lambda events: map(envelope, events),
        5: lambda events: [envelope(events)],
    }
    for name, encode in encodings.items():
        host = event(2, store(2, 3), name, storage_tier="host_pinned", residency_domain="worker", new_field=[1.5])
        for message in encode(
            [event(0, store(0, 2), name), event(1, store(2, 3), name), host, event(3, remove(2), name)]
        ):
            dynamo.publish(message)
        worker = Watched(dynamo.service, name)
        eventually(lambda worker=worker: worker.status().get("batches") == 4)
        assert (worker.tiers(TOKENS), worker.status()["state"]) == ((8, 12, 12), "exact")


def test_a_clear_empties_only_its_rank(dynamo):
    dynamo.publish([event(0, store(0, 1)), event(0, store(0, 2), rank=1), event(1, "cleared")])
    eventually(lambda: dynamo.match(TOKENS).get("dp") == {"1": 8})


@pytest.mark.parametrize(("encode", "left"), [(envelope, 0), (lambda message: message, 4)])
def test_a_gap_shows_as_partial_and_forgets_where_ids_have_no_holes(dynamo, encode, left):
    dynamo.publish(encode([event(0, store(0, 1)), event(2, remove(2))]))
    eventually(lambda: dynamo.status().get("gaps") == 1)
    dynamo.until(TOKENS, left, "partial")


@pytest.mark.parametrize("publisher", [1, 2])
def test_ids_that_start_again_are_a_restart(dynamo, publisher):
    dynamo.publish(envelope([event(0, store(0, 2)), event(1, store(2, 3))]))
    dynamo.until(TOKENS, 12)
    dynamo.publish(envelope([event(0, store(0, 1))], publisher))
    dynamo.until(TOKENS, 4, "exact")


@pytest.mark.parametrize(("event_id", "tier", "left"), [(1, "device", 4), (8, "device", 12), (1, "disk", 12)])
def test_json_ids_that_fall_far_are_a_restart_unless_a_lower_tier_counts_for_itself(dynamo, event_id, tier, left):
    dynamo.publish([event(7, store(0, 2)), event(9, store(2, 3)), event(event_id, store(0, 1), storage_tier=tier)])
    eventually(lambda: dynamo.status().get("batches") == 3)
    assert (dynamo.tiers(TOKENS)[0], dynamo.status()["state"]) == (left, "partial")


def test_bad_messages_and_events_are_counted_and_the_rest_apply(dynamo):
    for garbage in [b"", b"\x85\xc1", b"[" * 5000, b'{"worker_id": 7}', msgpack.packb({"payload": b"\x91" * 5000})]:
        dynamo.publish(garbage)
    middle = {"stored": store(1, 2)["stored"] | {"parent_hash": None, "start_position": 1}}
    unusable = [event(1, {"pinned": {}}), event(2, remove(0), storage_tier="tape"), event(3, middle)]
    unusable += [event(4, remove(0), residency_domain="cache"), event(5, {"stored": {"blocks": [{}]}})]
    dynamo.publish([event(0, store(0, 1)), None, *unusable, event(6, store(1, 2))])
    dynamo.until(TOKENS, 8, "partial")
    reasons = ["unknown_event", "unknown_medium", "unknown_parent", "other_owner", "malformed_event"]
    assert dynamo.status()["skipped"] == dict.fromkeys(reasons, 1)
    eventually(lambda: b"6 messages on the dynamo feed could not be decoded" in dynamo.service.get("/status").body)


def test_late_events_do_not_bring_back_an_unregistered_worker(dynamo):
    dynamo.publish(event(0, store(0, 1)))
    dynamo.until(TOKENS, 4)
    assert dynamo.service.post("/unregister", {"instance_id": 7, "model_name": "m"}).status == 200
    dynamo.publish([event(1, store(0, 2)), event(0, store(0, 1), worker=8)])
    Watched(dynamo.service, 8).until(TOKENS, 4)
    assert not dynamo.status()


# Dynamo 1.6.1's compute_block_hash_for_seq() of tokens 1 to 9, with is_eagle=True.
@pytest.mark.parametrize(
    ("adapter", "hashes"),
    [(None, [1914873892905420881, 1929047464662796003]), ("sql", [10150973096305138140, 12598748245443303125])],
)
def test_workers_with_eagle_score_beside_those_without(dynamo, adapter, hashes):
    blocks = [{"block_hash": name, "tokens_hash": local} for name, local in enumerate(hashes)]
    dynamo.publish([event(0, {"stored": {"blocks": blocks}}), event(0, store(0, 1), worker=8)])
    dynamo.settle()
    assert scores(dynamo.service, TOKENS, lora_name=adapter) == ({"7": 8} if adapter else {"7": 8, "8": 4})
    # A block counts only if the token after it matches too.
    for prompt in (TOKENS[:8], [*TOKENS[:8], 99]):
        assert dynamo.score(prompt, lora_name=adapter) == 4
    choice = select(dynamo.service, TOKENS, lora_name=adapter)
    assert (choice["worker_id"], choice["cached_tokens"]) == (7, 8)


def test_a_quiet_worker_is_forgotten_unless_its_url_answers(stage):
    dynamo = Dynamo(stage, more_flags=("--dynamo-forget-after", 1))
    register(dynamo.service, 7, url=stage.mock_engine("7", "--no-delay").url)
    dynamo.publish(event(0, store(0, 1)))
    dynamo.until(TOKENS, 4)
    dynamo.publish(event(0, store(0, 1), worker=8))
    eventually(lambda: [each["worker_id"] for each in dynamo.service.get("/status").json["departed_workers"]].count(8))
    assert scores(dynamo.service, TOKENS) == {"7": 4}
    complete(dynamo.service, TOKENS)
    dynamo.client.close()


def test_a_dump_published_again_gives_the_same_scores(dynamo):
    dynamo.publish([event(0, store(0, 3)), event(1, store(1, 2), storage_tier="disk"), event(2, remove(1))])
    eventually(lambda: dynamo.tiers(TOKENS) == (4, 4, 8))
    dumped = [each for each in dynamo.service.get("/dump").json["m:default"]["events"] if each["worker_id"] == 7]
    dynamo.publish([each | {"worker_id": 8} for each in dumped])
    eventually(lambda: Watched(dynamo.service, 8).tiers(TOKENS) == (4, 4, 8))


def test_the_manuals_example_does_what_it_says(dynamo):
    dynamo.publish((ROOT / "docs/engines/dynamo.md").read_text().split("```json")[1].split("```")[0].encode())
    eventually(lambda: Watched(dynamo.service, "gpu-1").tiers(TOKENS) == (4, 8, 8))
