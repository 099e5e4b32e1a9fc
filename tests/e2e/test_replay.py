"""`kvatlas replay` on logs that are already there."""

import gzip
import json
import time

import pytest
from harness import KVATLAS, ROOT, data_set, eventually, kvatlas

GOLDEN = ROOT / "tests/golden/log-v1.jsonl"
TOKENS = list(range(1, 13))
# The local hashes of TOKENS in blocks of 4.
A, B, C = 14643705804678351452, 16777012769546811212, 483935686894639516
DYNAMO = ("--model", "m", "--block-size", 4)


def stored(parent, *blocks):
    return {"stored": {"parent_hash": parent, "blocks": [{"block_hash": n, "tokens_hash": h} for n, h in blocks]}}


def removed(*names):
    return {"removed": {"block_hashes": names}}


def dynamo_line(milliseconds, worker, event_id, data):
    event = {"worker_id": worker, "event": {"event_id": event_id, "data": data}}
    return json.dumps({"timestamp": milliseconds, "event": event}, separators=(",", ":")) + "\n"


LINES = [
    dynamo_line(0, 7, 0, stored(None, (1, A), (2, B))),
    dynamo_line(1000, 7, 1, stored(2, (3, C))),
    dynamo_line(1500, 8, 0, stored(None, (1, A))),
    dynamo_line(2000, 7, 2, removed(2, 99)),
    dynamo_line(2500, 8, 5, stored(77, (3, C))),
]


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else "".join(content).encode())
    return path


@pytest.fixture
def log(tmp_path):
    return write(tmp_path / "dynamo.jsonl", LINES)


def scores(*arguments, status=0):
    result = kvatlas("replay", *arguments, "--query", "-", stdin=json.dumps({"model_name": "m", "token_ids": TOKENS}))
    assert result.returncode == status, result.stderr
    return {worker: ranks["0"] for worker, ranks in json.loads(result.stdout)["scores"].items()}


def summary(*arguments, **options):
    result = kvatlas("replay", *arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_summary_counts_blocks_churn_gaps_and_orphans(log):
    seven, eight = summary(log)["workers"]
    assert (seven["worker_id"], seven["blocks"]["gpu"], seven["peak_blocks"], seven["gaps"]) == ("7", 2, 3, 0)
    assert (seven["stored_blocks"], seven["removed_blocks"], seven["unknown_names"]) == (3, 2, 1)
    assert (eight["blocks"]["gpu"], eight["gaps"], eight["orphan_blocks"]) == (1, 1, 1)
    rows = [line.split() for line in kvatlas("replay", log, "--model", "m").stdout.splitlines()]
    assert rows[-1] == ["8", "0", "m", "1", "0", "0", "1", "2", "0", "1", "1"]


def test_the_golden_log_means_what_the_format_says():
    result = kvatlas("replay", GOLDEN, "--query", "-", stdin=json.dumps({"model_name": "m", "token_ids": TOKENS}))
    instances = json.loads(result.stdout)["instances"]
    assert {worker: (i["gpu"], i["cpu"]) for worker, i in instances.items()} == {"w1": (8, 12), "w3": (8, 8)}
    workers = {worker["worker_id"]: worker for worker in summary(GOLDEN)["workers"]}
    assert (workers["w1"]["stored_blocks"], workers["w1"]["blocks"]) == (2, {"gpu": 2, "cpu": 1, "disk": 0})
    assert (workers["w2"]["left"], workers["w2"]["gaps"], workers["w2"]["clears"]) == (True, 1, 1)


@pytest.mark.parametrize(
    ("until", "expected"),
    [("0", {"7": 8}), ("999ms", {"7": 8}), ("1s", {"7": 12}), ("1.5", {"7": 12, "8": 4}), ("1h", {"7": 4, "8": 4})],
)
def test_until_takes_a_span(log, until, expected):
    assert scores(log, *DYNAMO, "--until", until) == expected


def test_a_timestamp_without_its_unit_gets_a_warning(log):
    assert "write 1500ms" in kvatlas("replay", log, "--until", 1500).stderr
    assert kvatlas("replay", log, "--until", 1).stderr == kvatlas("replay", log, "--until", "1h").stderr == ""


@pytest.mark.parametrize("until", ["2026-03-01T12:00:01.25Z", "2026-03-01 13:00:02+01:00", "1772366402", "2s"])
def test_until_takes_a_time(until):
    assert scores(GOLDEN, "--until", until) == {"w1": 12}


def test_each_query_gets_one_reply_even_a_bad_one(log, tmp_path):
    bodies = [{"model_name": "m", "block_hashes": [A - 2**64]}, {"model_name": "x", "token_ids": []}, {"token_ids": 1}]
    queries = write(tmp_path / "queries", ["\ufeff", *(json.dumps(body) + "\r\n\r\n" for body in bodies)])
    result = kvatlas("replay", log, *DYNAMO, "--query", queries)
    by_hash, unknown_model, malformed = map(json.loads, result.stdout.splitlines())
    assert by_hash["scores"] == {"7": {"0": 4}, "8": {"0": 4}}
    assert "error" in unknown_model and "error" in malformed
    assert result.returncode == 1 and "line 5" in result.stderr and "line 3" not in result.stderr


def test_compressed_piped_and_reformatted_logs_read_alike(log, tmp_path):
    expected = summary(log)
    assert summary("-", stdin="".join(LINES)) == expected
    assert summary(write(tmp_path / "packed", gzip.compress(log.read_bytes()))) == expected
    spaced = [json.dumps(json.loads(line), sort_keys=True) + "\r\n\n" for line in LINES]
    assert summary(write(tmp_path / "spaced", ["\ufeff", *spaced])) == expected


def test_a_damaged_line_is_named_and_the_rest_is_read(tmp_path):
    log = write(tmp_path / "log", [LINES[0], "\n", LINES[2][:40] + "\n", dynamo_line(1, 7, 1, {"stored": 3}), LINES[1]])
    assert scores(log, *DYNAMO, status=1) == {"7": 12}
    errors = kvatlas("replay", log).stderr
    assert f"{log}: line 3: " in errors and f"{log}: line 4: the event lacks its data, blocks" in errors


@pytest.mark.parametrize("compress", [False, True])
def test_a_torn_last_line_is_only_a_warning(tmp_path, compress):
    text = "".join(LINES[:3]).encode()
    log = write(tmp_path / "log", gzip.compress(text, compresslevel=0)[:-30] if compress else text[:-20])
    assert scores(log, *DYNAMO) == {"7": 12}
    assert "warning" in (errors := kvatlas("replay", log).stderr) and "line 3" in errors


def test_a_whole_last_line_that_is_wrong_is_not_taken_for_torn(tmp_path):
    assert scores(write(tmp_path / "log", [LINES[0], '{"timestamp": 1}']), *DYNAMO, status=1) == {"7": 8}


def test_a_snapshot_that_lacks_a_part_counts_as_a_gap(tmp_path):
    lines = GOLDEN.read_text().splitlines(keepends=True)
    for kept in (lines[:3], lines[:2] + lines[3:4], lines[:3] + lines[4:5]):
        assert summary(write(tmp_path / "log", kept))["workers"][0]["gaps"] == 1


def test_dynamos_rotated_files_go_by_their_numbers(log, tmp_path):
    names = ["kv.jsonl", "kv1.jsonl", "kv2.jsonl", "kv9.jsonl", "kv10.jsonl"]
    files = [write(tmp_path / name, line) for name, line in zip(names, LINES, strict=True)]
    assert summary(*sorted(files)) == summary(log)


def test_a_second_dynamo_recording_goes_on_from_the_first(log, tmp_path):
    later = write(tmp_path / "later.jsonl", dynamo_line(100, 7, 3, stored(1, (2, B))))
    assert scores(log, later, *DYNAMO, "--until", "2599ms") == {"7": 4, "8": 4}
    assert scores(log, later, *DYNAMO, "--until", "2600ms") == {"7": 12, "8": 4}


def test_files_with_wall_clock_times_are_merged(tmp_path):
    lines = GOLDEN.read_text().splitlines(keepends=True)
    files = write(tmp_path / "a", lines[4::2]), write(tmp_path / "b", lines[:4] + lines[5::2])
    assert summary(*files) == summary(GOLDEN)


def test_a_prefix_shows_when_and_where_it_was_stored_and_removed(log):
    changes = summary(log, "--block-size", 4, "--prefix", ",".join(map(str, TOKENS)))["changes"]
    assert [(c["time"], c["worker_id"], c["change"], c["tokens"]["gpu"], c["line"]) for c in changes] == [
        ("0.000s", "7", "stored", 8, f"{log}:1"),
        ("1.000s", "7", "stored", 12, f"{log}:2"),
        ("1.500s", "8", "stored", 4, f"{log}:3"),
        ("2.000s", "7", "removed", 4, f"{log}:4"),
    ]
    prompts = [{"token_ids": TOKENS, "cache_salt": "s"}, {"block_hashes": [A], "routing_group": "decode"}]
    table = kvatlas("replay", GOLDEN, "--prefix", "-", stdin="\n".join(map(json.dumps, prompts))).stdout
    assert [row.split()[:7] for row in table.splitlines()[1:]] == [
        ["2026-03-01T12:00:02.500000Z", "2", "stored", "0", "0", "4", "w2/1"],
        ["2026-03-01T12:00:05.000000Z", "2", "left", "0", "0", "0", "w2/1"],
    ]


def test_a_prefix_that_comes_and_goes_within_one_line_is_seen(tmp_path):
    store = {"kind": "stored", "tier": "device", "names": [1], "hashes": [A]}
    line = {"kind": "events", "worker": "w\x1b[2J", "events": [store, store | {"kind": "removed"}]}
    result = kvatlas("replay", "-", "--block-size", 4, "--prefix", "1,2,3,4", stdin=json.dumps(line))
    assert [row.split()[2] for row in result.stdout.splitlines()[1:]] == ["stored", "removed"]
    assert "\x1b" not in result.stdout


def test_a_capture_of_a_real_engine_predicts_its_last_hit(tmp_path):
    lines = data_set("vllm-0.10.2-capture.jsonl").read_text().splitlines(keepends=True)
    requests = [(number, json.loads(line)) for number, line in enumerate(lines)]
    number, request = [(n, r) for n, r in requests if r.get("cached_tokens") and not r["cache_salt"]][-1]
    query = json.dumps({"model_name": "m", "token_ids": request["token_ids"][:-1]})
    result = kvatlas("replay", write(tmp_path / "log", lines[:number]), "--model", "m", "--query", "-", stdin=query)
    assert json.loads(result.stdout)["scores"] == {"0": {"0": request["cached_tokens"]}}


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--query", "-"], 2, "--model"),
        (["--query", "-", "--model", "m"], 2, "--block-size"),
        (["--until", "noon"], 2, "--until takes"),
        (["--until", "2026-03-01T12:00:00Z"], 2, "a span such as"),
        (["--prefix", "1,,2"], 2, "--prefix"),
        (["--hold"], 2, "--nats"),
        (["-", "--query", "-"], 2, "standard input"),
        (["missing.jsonl"], 1, "missing.jsonl: No such file"),
    ],
)
def test_a_mistake_is_named(log, arguments, status, cause):
    result = kvatlas("replay", log, *arguments, stdin="")
    assert (result.returncode, result.stdout) == (status, "") and cause in result.stderr


def test_a_log_of_a_later_version_is_refused():
    result = kvatlas("replay", "-", stdin=GOLDEN.read_text().replace('"version":1', '"version":2'))
    assert (result.returncode, result.stdout) == (1, "") and "version 2" in result.stderr


def served_scores(service):
    reply = service.post("/query", {"model_name": "m", "token_ids": TOKENS})
    return reply.json.get("scores")


def test_republished_blocks_outlast_the_replay(stage, log):
    nats = stage.nats()
    service = stage.serve("--nats", nats.url)
    started = time.monotonic()
    result = kvatlas("replay", log, *DYNAMO, "--nats", nats.url, "--speed", 5)
    assert result.returncode == 0 and time.monotonic() - started >= 0.5
    eventually(lambda: served_scores(service) == {"7": {"0": 4}, "8": {"0": 4}})


def test_a_held_replay_serves_a_late_service_without_the_workers_urls(stage):
    nats = stage.nats()
    replay = stage.start(KVATLAS, "replay", GOLDEN, "--nats", nats.url, "--hold")
    service = stage.serve("--nats", nats.url)
    eventually(lambda: served_scores(service) == {"w1": {"0": 8}, "w3": {"0": 8}})
    assert b"w1:8000" not in service.get("/workers").body
    assert replay.stop() == 0


def test_a_slow_replay_shows_its_progress(stage, log):
    replay = stage.start(KVATLAS, "replay", log, "--speed", 0.001)
    eventually(lambda: "read 2 lines (100%), up to 1.000s" in replay.log)
