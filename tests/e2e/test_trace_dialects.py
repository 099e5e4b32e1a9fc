"""`kvatlas simulate` reads the traces of other tools, and works out what they do not state."""

import json
import random

import pytest
from harness import ROOT, kvatlas
from simulator import alone, length_s, line, report_alone, simulate

GOLDEN = ROOT / "tests/golden/traces"


@pytest.mark.parametrize(
    ("name", "dialect", "id_tokens", "sessions", "prompt_tokens", "cached_tokens"),
    [
        # Its ids are hashes of single blocks, so the second chat's id 1 is no hit under another first block.
        ("qwen-bailian", "Qwen-Bailian", 16, 2, 143, 32),
        ("dynamo-export", "Mooncake", 64, 3, 514, 128),
        ("dynamo-request-trace", "Dynamo", 32, 2, 202, 64),
        ("aiperf", "AIPerf", 512, 2, 3300, 1024),
    ],
)
def test_each_dialect_is_found_with_its_units(name, dialect, id_tokens, sessions, prompt_tokens, cached_tokens):
    report = report_alone((GOLDEN / f"{name}.jsonl").read_text())
    figures = report["policies"]["default"]
    assert report["trace"] == {"dialect": dialect, "id_tokens": id_tokens, "requests": 3, "sessions": sessions}
    assert (figures["prompt_tokens"], figures["cached_tokens"]) == (prompt_tokens, cached_tokens)
    assert 10 < length_s(figures) < 10.3


def test_recorded_traces_of_every_version_open():
    old, new = ((GOLDEN / f"recorded-{name}.jsonl").read_text() for name in ("without-details", "v1"))
    assert (alone(old)["cached_tokens"], alone(new)["cached_tokens"]) == (512, 624)
    assert alone(new.replace('"version": 1', '"version": 2')) == alone(old)
    mixed = report_alone(old.splitlines(True)[0] + new.splitlines(True)[1])
    assert mixed["policies"]["default"]["cached_tokens"] == 512
    assert "1 of 2 requests has no block ids" in mixed["warnings"][1]


@pytest.mark.parametrize("size", [1, 16, 48, 64, 256, 512, 1024])
@pytest.mark.parametrize("has_last_id", [True, False])
def test_the_tokens_of_an_id_follow_from_the_lengths(size, has_last_id):
    rng = random.Random(size)
    lengths = [rng.randint(size, 30 * size) for _ in range(50)]
    counts = [-(-length // size) if has_last_id else length // size for length in lengths]
    trace = "".join(line(0, range(count), input_length=length) for length, count in zip(lengths, counts, strict=True))
    report = report_alone(trace)
    assert (report["trace"]["id_tokens"], report["block_size"]) == (size, min(size, 512))


def test_an_id_too_many_or_too_few_still_means_mooncakes_size():
    trace = line(0, [1, 2, 3], input_length=1024) + line(9000, [1], input_length=1024)
    assert alone(trace)["cached_tokens"] == 512


def test_long_prompts_with_small_ids_are_simulated_in_larger_blocks():
    trace = line(0, range(4096), size=16) * 600
    assert report_alone(trace)["block_size"] == 32
    assert report_alone(trace, "--block-size", 512)["block_size"] == 512


def test_dynamos_other_field_names_are_read():
    trace = line(0, [1, 2], output=5) + line(9000, [1, 2, 3])
    renamed = trace.replace("_length", "_tokens").replace("timestamp", "created_time")
    assert alone(renamed) == alone(trace)


def test_a_missing_output_length_is_assumed_with_a_warning():
    result = kvatlas("simulate", "--trace", "-", "--json", stdin=line(0, [1], output=None))
    assert "no output length. 200 tokens are assumed" in result.stderr
    assert json.loads(result.stdout)["policies"] == simulate("--trace", "-", stdin=line(0, [1], output=200))["policies"]
    known = line(0, [1], output=10) + line(0, [2], output=30)
    assert alone(known + line(0, [3], output=None)) == alone(known + line(0, [3], output=20))


def test_a_trace_without_timestamps_runs_in_the_order_of_its_lines():
    prompts = [[1, 2], [3, 4], [1, 2, 5], [3, 4, 6]]
    flags = "--in-flight", 1, "--cache-tokens", 2560
    report = report_alone("".join(line(None, ids) for ids in prompts), *flags)
    assert report["policies"]["default"] == alone("".join(line(n, ids) for n, ids in enumerate(prompts)), *flags)
    assert "no timestamps" in report["warnings"][0]


def test_a_session_without_a_start_begins_with_the_trace():
    report = report_alone(line(70000, [1]) + line(None, [2], session_id="a") + line(75000, [3]))
    assert 5 < length_s(report["policies"]["default"]) < 5.1 and "start with the trace" in report["warnings"][0]


def test_turns_without_ids_add_to_their_session_as_in_aiperf():
    def turn(name, length):
        return line(None, [], output=100, input_length=length, hash_ids=None, session_id=name)

    report = report_alone(turn("a", 300) + turn("b", 300) + turn("a", 50), "--block-size", 16)
    figures = report["policies"]["default"]
    assert (figures["prompt_tokens"], figures["cached_tokens"]) == (300 + 300 + 450, 400)
    assert any("a turn's new input" in warning for warning in report["warnings"])


def test_turns_that_hold_only_their_new_input_are_pointed_out():
    trace = "".join(line(None, [turn], session_id=7) for turn in range(3))
    assert any("share no prefix with the turn before" in warning for warning in report_alone(trace)["warnings"])


def test_dynamos_requests_without_hashes_are_counted():
    record = {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": {"request_id": "x"}}
    bare = json.dumps(record) + "\n"
    report = report_alone((GOLDEN / "dynamo-request-trace.jsonl").read_text() + bare)
    assert report["trace"]["requests"] == 3 and "were left out: 1" in report["warnings"][0]
    assert 'no requests with the prompt\'s hashes in "replay"' in kvatlas("simulate", "--trace", "-", stdin=bare).stderr


@pytest.mark.parametrize("path", sorted(GOLDEN.iterdir()), ids=lambda path: path.stem)
def test_replay_points_to_simulate(path):
    result = kvatlas("replay", path)
    assert result.returncode == 1 and "kvatlas simulate --trace" in result.stderr and "damaged" not in result.stderr
