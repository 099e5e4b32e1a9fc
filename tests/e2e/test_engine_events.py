"""What each kind of engine event does to a score."""

import hashlib
import itertools

import msgpack
import pytest
from fake_engine import CLEARED, A, B, C, D, Watched, as_array, removed, stored
from harness import Stage, eventually

FULL = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
WORKERS = itertools.count()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("events"))
    yield stage.serve()
    stage.close()


class Worker(Watched):
    def __init__(self, service, source, **fields):
        super().__init__(service, f"w{next(WORKERS)}")
        self.source = source
        self.register(source, **fields)
        source.await_subscriber()

    def send(self, *events):
        self.source.send(*events)
        self.settle()

    def settle(self):
        eventually(lambda: self.status()["batches"] == self.source.sequence)

    def skipped(self):
        return self.status()["skipped"]


@pytest.fixture
def worker_with(service, engines):
    made = []

    def make(**fields):
        made.append(Worker(service, engines(replay=False), **fields))
        return made[-1]

    yield make
    for each in made:
        service.post("/unregister", {"instance_id": each.worker, "model_name": "m"})


@pytest.fixture
def worker(worker_with):
    return worker_with()


NAMES = {
    "small": [0, 1, 2],
    "signed": [-(2**63), -1, -(2**40)],
    "unsigned": [2**63, 2**64 - 1, 2**63 + 1],
    "bytes": [hashlib.sha256(bytes([i])).digest() for i in range(3)],
    "bytes with one end in common": [bytes([i]) + bytes(31) for i in range(3)],
}
FORMS = {
    "oldest array": lambda event: as_array(event, 6 if event["type"] == "BlockStored" else 2),
    "array with unknown fields": lambda event: [*as_array(event), {"new": [1.5, b"x"]}],
    "map": lambda event: event,
    "map with the type last and unknown keys": lambda event: {"new": [[{}]], 7: True} | dict(reversed(event.items())),
}


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_kind_of_hash_scores_the_same(worker, form, names):
    write, (a, b, c) = FORMS[form], NAMES[names]
    worker.send(write(stored([a, b], A + B)), write(stored([c], C, parent=b)))
    assert worker.score(A + B + C + D) == 12
    worker.send(write(removed(b)))
    assert worker.score(A + B + C) == 4
    worker.send(write(CLEARED))
    assert worker.score(A) == 0
    assert (worker.status()["state"], worker.status()["block_size"], worker.skipped()) == ("exact", 4, {})


@pytest.mark.parametrize("batch", [lambda events: [1.5, events], lambda events: {"ts": 1.5, "events": events}])
def test_a_batch_may_lack_a_rank_or_be_a_map(worker, batch):
    worker.source.send_payload(msgpack.packb(batch([stored([1], A)])))
    worker.settle()
    assert worker.match(A)["dp"] == {"0": 4}


@pytest.mark.parametrize(
    ("fields", "left"), [({}, 4), ({"engine": "sglang"}, 0), ({"engine": "trtllm"}, 0), ({"count_copies": False}, 0)]
)
def test_two_stores_need_two_removals_only_from_vllm(worker_with, fields, left):
    worker = worker_with(**fields)
    worker.send(stored([1], A), stored([1], A), removed(1))
    assert worker.score(A) == left
    worker.send(removed(1))
    assert worker.score(A) == 0


def test_a_run_of_single_removals_ends_where_the_events_differ(worker):
    names = [2**63 + 1, -(2**62), 2**63 + 3, 2**63 + 4]
    worker.send(stored(names, A + B + C + D), stored(names, [], block_size=0, medium="CPU"))
    worker.send(removed(names[3]), removed(names[1]), removed(names[2], medium="CPU"), removed(names[3], medium="CPU"))
    assert worker.tiers(A + B + C + D) == (4, 8, 8)
    assert worker.status()["blocks"] == {"gpu": 2, "cpu": 2, "disk": 0}


@pytest.mark.parametrize(("medium", "tiers"), [("CPU", 4), ("cpu", 4), ("CPU_PINNED", 4), ("STORAGE", 0), ("DISK", 0)])
def test_a_block_offloaded_by_hash_alone_outlives_its_device_copy(worker, medium, tiers):
    worker.send(stored([1], A), stored([1, 99], [], block_size=0, medium=medium), removed(1))
    assert worker.tiers(A) == (0, tiers, 4)
    worker.send(removed(1, medium=medium))
    assert worker.tiers(A) == (0, 0, 0)


@pytest.mark.parametrize("with_tokens", [True, False])
def test_a_larger_offloaded_block_counts_only_where_all_of_it_matches(worker, with_tokens):
    worker.send(stored([1, 2, 3, 4], A + B + C + D))
    worker.send(stored([2, 4], A + B + C + D if with_tokens else [], block_size=8, medium="CPU"), removed(4, 3, 2, 1))
    assert worker.tiers(A + B + C + D) == (0, 16, 16)
    assert worker.tiers(A + B + C + A) == (0, 8, 8)
    assert worker.tiers(A + C) == (0, 0, 0)
    worker.send(removed(4, medium="CPU"))
    assert worker.tiers(A + B + C + D) == (0, 8, 8)
    worker.send(removed(2, medium="CPU"))
    assert sum(worker.status()["blocks"].values()) == 0


def test_an_adapter_keeps_its_blocks_apart(worker):
    worker.send(stored([1, 2], A + B, lora_id=1, lora_name="fr", extra_keys=[["fr"], ["fr"]]))
    assert [worker.score(A + B, **query) for query in ({"lora_name": "fr"}, {"lora_name": "de"}, {})] == [8, 0, 0]
    assert worker.score(A + B, lora_name="fr", cache_salt="fr") == 0


@pytest.mark.parametrize("adapter", [{}, {"lora_name": "fr"}])
def test_a_salt_on_the_first_block_covers_later_stores(worker, adapter):
    lead = list(adapter.values())
    worker.send(stored([1, 2], A + B, extra_keys=[[*lead, "s"], lead or None], **adapter))
    worker.send(stored([3], C, parent=2, extra_keys=[lead or None], **adapter))
    assert [worker.score(A + B + C, cache_salt=salt, **adapter) for salt in ("s", "t", None)] == [12, 0, 0]


def test_an_offloaded_block_keeps_the_salt_that_its_event_leaves_out(worker):
    worker.send(stored([1], A, extra_keys=[["s"]]), stored([1], A, medium="CPU"), removed(1))
    worker.send(stored([2], B, parent=1, medium="CPU"))
    assert (worker.tiers(A + B, cache_salt="s"), worker.tiers(A + B)) == ((0, 8, 8), (0, 0, 0))


@pytest.mark.parametrize(
    "event", [stored([1], A, cache_salt="s"), as_array(stored([1], A, lora_name={"cache_salt": "s"}), 8)]
)
def test_sglang_names_its_salt_in_a_field_or_a_map(worker_with, event):
    worker = worker_with(engine="sglang")
    worker.send(event)
    assert (worker.score(A, cache_salt="s"), worker.score(A), worker.score(A, lora_name="s")) == (4, 0, 0)


@pytest.mark.parametrize("key", [["0123456789abcdef" * 4, -2], "image-1", b"embedding digest"])
def test_a_match_ends_at_a_block_with_an_image(worker, key):
    worker.send(stored([1, 2, 3], A + B + C, extra_keys=[None, [key], None]))
    worker.send(stored([1, 2, 3], A + B + C, medium="CPU"))
    assert worker.tiers(A + B + C) == (4, 4, 4)


def test_an_image_is_hashed_as_dynamo_hashes_it(worker, service):
    worker.send(stored([1], A, extra_keys=[[[f"{42:016x}ff", 0], [f"{7:016x}ff", 2]]]))
    reply = service.post("/query_by_hash", {"model_name": "m", "block_hashes": [6295130183325757331]})
    assert reply.json["scores"] == {worker.worker: {"0": 4}}


@pytest.mark.parametrize("kind", ["chunked_local_attention", "cross_attention", None])
@pytest.mark.parametrize("group", [0, 2])
def test_cache_groups_that_are_not_followed_change_no_score(worker, kind, group):
    other = {"group_idx": group, "kv_cache_spec_kind": kind}
    worker.send(stored([2], A + B, block_size=4, **other), stored([7], C + D, block_size=8, **other))
    worker.send(stored([1, 2], A + B, **FULL), stored([2], [], **other), stored([3], C, parent=2, **other))
    worker.send(removed(1, 2, group_idx=group))
    assert (worker.score(A + B + C), worker.score(C + D), worker.skipped()) == (8, 0, {"other_cache_group": 5})
    worker.send(removed(2, group_idx=1))
    assert worker.score(A + B) == 4


def test_a_block_needs_every_full_attention_group(worker):
    worker.send(stored([1], A, **FULL), stored([1], A, **FULL | {"group_idx": 2}), removed(1, group_idx=2))
    assert worker.score(A) == 0


def test_token_pairs_match_the_plain_prompt(worker_with):
    worker = worker_with(engine="sglang")
    worker.send(stored([1, 2], list(itertools.pairwise(A + B + C[:1]))))
    assert worker.score(A + B + C) == 8


def test_a_partial_block_does_not_set_the_block_size(worker):
    worker.send(stored([9], D[:3], block_size=3))
    worker.send(stored([1], A), stored([2], B[:2], parent=1, block_size=2))
    assert (worker.score(A + B), worker.score(D), worker.status()["block_size"]) == (4, 0, 4)
    assert (worker.skipped(), worker.status()["state"]) == ({"partial_block": 1}, "exact")


@pytest.mark.parametrize("size", [2, 8])
def test_a_registered_block_size_wins_and_the_status_names_both(worker_with, size):
    worker = worker_with(block_size=size)
    worker.send(stored([1], A), stored([2], B, parent=1))
    assert (worker.score(A + B), worker.skipped()) == (0, {"other_block_size": 2})
    assert f"block size is 4, but the worker was given block size {size}" in worker.problems()


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ({"type": "BlockPinned", "block_hashes": "all"}, "unknown_event"),
        (["BlockPinned", [2]], "unknown_event"),
        (17, "unknown_event"),
        (stored([2], B, parent=1, medium="TAPE"), "unknown_medium"),
        (stored([2], B, parent=1, locality="REMOTE"), "other_owner"),
        (stored([2], B, parent=1, lora_id=3), "unnamed_adapter"),
        (stored([2, 3], B, parent=1), "token_count"),
        (stored([2], B + C, parent=1), "token_count"),
        (stored([2], [], parent=1), "token_count"),
        (stored([2], B, parent=1, block_size=0), "token_count"),
        (stored([2], B + C[:2], parent=1, block_size=6, medium="CPU"), "other_block_size"),
        (stored([2], [], block_size=8, medium="CPU"), "unknown_offloaded_block"),
        (stored([2], [*B[:3], 2**32], parent=1), "malformed_event"),
        (stored([2], [*B[:3], -1], parent=1), "malformed_event"),
        (stored([2], B, parent=1.5), "malformed_event"),
        (stored([2], B, parent=1, extra_keys=[None, None]), "malformed_event"),
        (["BlockRemoved"], "malformed_event"),
    ],
)
def test_an_unusable_event_is_counted_and_its_neighbours_apply(worker, event, reason):
    worker.send(stored([1], A), event, stored([5], C))
    assert (worker.tiers(A + B), worker.score(C), worker.skipped()) == ((4, 4, 4), 4, {reason: 1})


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xc1", b"{}", b"\x93\x00\xdd\xff\xff\xff\xff", b"\x91" * 100000, b"\x92\x00\x91" + b"\x91" * 100000],
    ids=lambda payload: payload[:8].hex(),
)
def test_an_undecodable_batch_is_named_and_the_stream_goes_on(worker, payload):
    worker.send(stored([1], A))
    worker.source.send_payload(payload)
    worker.source.events.send_multipart([b"two", b"frames"])
    worker.send(stored([2], B, parent=1))
    assert (worker.score(A + B), worker.status()["undecodable"], worker.status()["state"]) == (8, 2, "partial")
    assert "could not be decoded" in worker.problems()


def offload(worker, *events):
    worker.send(stored([1, 2], A + B), stored([1, 2], A + B, medium="CPU"), *events)


def test_a_reset_of_vllms_prefix_cache_keeps_the_lower_tiers(worker):
    offload(worker, CLEARED)
    assert worker.tiers(A + B) == (0, 8, 8)
    worker.send(removed(2, medium="CPU"), stored([1], A), stored([1], A, medium="CPU"))
    assert worker.tiers(A + B) == (4, 4, 4)


def test_a_lower_tier_that_stores_an_old_block_again_was_reset_too(worker):
    offload(worker, CLEARED, stored([1], A), stored([1], A, medium="CPU"))
    assert worker.tiers(A + B) == (4, 4, 4)
    worker.send(removed(1), removed(1, medium="CPU"))
    assert worker.tiers(A + B) == (0, 0, 0)


def test_an_offloaded_block_that_names_no_adapter_has_that_of_its_name(worker):
    worker.send(stored([1, 2], A + B, lora_id=7, lora_name="sql", extra_keys=[["sql"], ["sql"]]))
    worker.send(stored([1], A, medium="cpu"), removed(2), stored([2], B, parent=1, medium="cpu"), removed(1))
    worker.send(stored([9], C, medium="cpu"))
    assert worker.tiers(A + B, lora_name="sql") == (0, 8, 8)
    assert (worker.tiers(A + B), worker.tiers(C)) == ((0, 0, 0), (0, 4, 4))
