"""`kvatlas simulate`, and the default policy as the simulator measures it."""

import gzip
import re

import pytest
from harness import data_set, kvatlas, sanitizer
from simulator import alone, line, simulate

FLEET = ["--workers", 8, "--cache-tokens", 1048576, "--block-size", 512, "--prefill-rate", 8000]
long_run = pytest.mark.skipif(sanitizer() == "tsan", reason="ThreadSanitizer takes minutes for each")


def best_other(report, figure):
    return min(figures[figure] for name, figures in report["policies"].items() if name != "default")


@long_run
def test_default_policy_on_the_conversation_trace():
    report = simulate("--trace", data_set("mooncake-conversation.jsonl"), *FLEET)
    default, dynamo, lmetric = (report["policies"][name] for name in ("default", "dynamo", "lmetric"))
    assert default["hit_rate"] >= 0.96 * report["pooled_hit_rate"]
    assert default["ttft_mean_s"] <= min(0.85 * dynamo["ttft_mean_s"], lmetric["ttft_mean_s"])
    for figure in ("ttft_p99_s", "tpot_mean_ms"):
        assert default[figure] <= 1.05 * best_other(report, figure)


@pytest.mark.parametrize(
    "workload",
    [
        "hot-prefix",
        "no-reuse",
        "long-outputs",
        "bursts",
        "agents",
        "documents",
        "chat --no-stream",
        "chat --worker-speeds 1,0.5",
        "chat --workers 64",
        "long-outputs --workers 64",
    ],
)
@long_run
def test_default_policy_is_close_to_the_lowest_latency(workload):
    report = simulate("--workload", *workload.split())
    assert report["policies"]["default"]["latency_mean_s"] <= 1.05 * best_other(report, "latency_mean_s")


def spread(policy, trace, *flags, workers=4):
    """The requests of each worker, busiest first."""
    report = simulate("--trace", "-", "--workers", workers, "--policy", policy, *flags, stdin=trace)
    return sorted((worker["requests"] for worker in report["policies"][policy]["workers"]), reverse=True)


def sharing(blocks, count, gap_ms, output=1):
    """Prompts of ten blocks, of which the first `blocks` are the same in all."""
    own = [range(100 * n + 100, 100 * n + 110 - blocks) for n in range(count)]
    return "".join(line(gap_ms * n, [*range(blocks), *own[n]], output) for n in range(count))


def test_the_rules_of_other_routers_run_by_default_and_only_here():
    assert {"smg", "llm-d"} < set(simulate("--trace", "-", stdin=line(0, [1]))["policies"])
    assert kvatlas("serve", "--policy", "smg").returncode == 2


def test_smg_follows_a_match_of_more_than_30_percent():
    assert spread("smg", sharing(4, count=4, gap_ms=1)) == [4, 0, 0, 0]
    assert spread("smg", sharing(3, count=4, gap_ms=1)) == [1, 1, 1, 1]


def test_smg_spills_from_a_holder_that_is_four_requests_above_the_mean():
    assert spread("smg", sharing(9, count=6, gap_ms=1)) == [6, 0, 0, 0]
    assert spread("smg", sharing(9, count=7, gap_ms=1)) == [6, 1, 0, 0]


@pytest.mark.parametrize(("gap_ms", "expected"), [(9000, [2, 2]), (11000, [3, 1])])
def test_smg_counts_a_full_cache_as_load_after_its_next_poll(gap_ms, expected):
    trace = line(0, range(40), output=3000) + "".join(line(gap_ms, [100 + n]) for n in range(3))
    assert spread("smg", trace, "--cache-tokens", 24000, workers=2) == expected


def test_llm_d_weighs_the_whole_prefix_as_three_and_the_queue_as_two():
    slow = "--prefill-rate", 100
    assert spread("llm-d", sharing(7, count=4, gap_ms=1000), *slow) == [4, 0, 0, 0]
    assert spread("llm-d", sharing(6, count=4, gap_ms=1000), *slow) == [2, 2, 0, 0]


def test_llm_d_leaves_a_small_match_for_a_free_cache():
    trace = sharing(2, count=2, gap_ms=2000, output=3000)
    assert spread("llm-d", trace, "--cache-tokens", 8192 * 4) == [2, 0, 0, 0]
    assert spread("llm-d", trace, "--cache-tokens", 8192 * 3) == [1, 1, 0, 0]


def test_steps_take_the_time_that_the_model_says():
    figures = alone(line(0, [1, 2, 3, 4, 5], output=11))
    assert figures["ttft_mean_s"] == pytest.approx(2 * 0.006 + 2560 / 8000)
    assert figures["tpot_mean_ms"] == pytest.approx(6.35)


def test_an_arrival_joins_the_next_step_and_slows_the_running_request():
    flags = "--step-ms", 10, "--decode-ms", 0, "--prefill-rate", 5120
    figures = alone(line(0, [1], output=101) + line(305, [2]), *flags)
    assert figures["ttft_p99_s"] == pytest.approx(0.005 + 0.11)
    assert figures["latency_mean_s"] == pytest.approx((0.11 + 1 + 0.1 + 0.115) / 2)


@pytest.mark.parametrize(("block_size", "cached"), [(512, 1024), (16, 1024 + 400), (1024, 1024), (48, 1392)])
def test_hits_are_whole_blocks_before_the_last_token(block_size, cached):
    figures = alone(line(0, [1, 2, 3], rest=100) + line(9000, [1, 2, 3], rest=100), "--block-size", block_size)
    assert figures["cached_tokens"] == cached
    assert figures["prediction_accuracy"] == 1


def test_a_host_cache_turns_evictions_into_hits():
    trace = "".join(line(9000 * turn, [turn % 3, 10 + turn % 3, 20 + turn], rest=9) for turn in range(6))
    small = alone(trace, "--cache-tokens", 1536)
    assert small["missed_tokens"]["evicted"] == 3 * 1024
    assert alone(trace, "--cache-tokens", 1536, "--host-cache-tokens", 65536)["cached_tokens"] == 3 * 1024


def test_a_request_larger_than_the_cache_is_served():
    assert alone(line(0, list(range(20))) * 2, "--cache-tokens", 2048)["requests"] == 2


def test_late_events_are_all_that_the_router_sees():
    flags = "--workload", "chat", "--workers", 4, "--cache-tokens", 200000, "--policy", "default"
    prompt, late = (simulate(*flags, "--event-delay-ms", delay)["policies"]["default"] for delay in (5, 600000))
    assert prompt["prediction_accuracy"] > 0.95 and late["prediction_accuracy"] < 0.85
    assert late["missed_tokens"]["out_of_sync"] > 0 == prompt["missed_tokens"]["out_of_sync"]


def test_runs_repeat_and_every_token_is_accounted_for():
    flags = "--workload", "chat", "--workers", 3, "--cache-tokens", 200000
    report = simulate(*flags)
    assert report == simulate(*flags)
    for figures in report["policies"].values():
        assert figures["cached_tokens"] + sum(figures["missed_tokens"].values()) == figures["prompt_tokens"]
        assert sum(worker["requests"] for worker in figures["workers"]) == figures["requests"]


def test_a_sweep_finds_the_smallest_fleet_that_meets_the_target():
    sweep = "--sweep-workers", "8,2,4", "--sweep-host-cache-tokens", "0,2000000", "--ttft-target", "8s"
    report = simulate("--workload", "chat", "--workers", 4, "--cache-tokens", 150000, "--policy", "default", *sweep)
    points = {(point["workers"], point["host_cache_tokens"]): point for point in report["sweep"]}
    assert len(points) == 6
    assert all(point["meets_target"] == (point["ttft_p99_s"] <= 8) for point in points.values())
    assert points[4, 2000000]["hit_rate"] > points[4, 0]["hit_rate"]
    assert not points[2, 0]["meets_target"]
    assert report["smallest_fleet"] == points[min(size for size, point in points.items() if point["meets_target"])]


def test_a_trace_reads_the_same_however_it_was_saved(tmp_path):
    lines = [line(1700000000000.5, [1, 2]), line(1700000009000, [1, 2, 3])]
    saved = tmp_path / "trace.gz"
    saved.write_bytes(gzip.compress(("\ufeff" + "\r\n".join(reversed(lines)) + '{"timesta').encode()))
    assert simulate("--trace", saved) == simulate("--trace", "-", stdin="".join(lines))


def test_whole_numbers_may_be_written_with_a_point():
    lines = line(0, [1, 2]) + line(9000, [1, 2, 3])
    assert alone(re.sub(r"\d+", r"\g<0>.0", lines)) == alone(lines)


@pytest.mark.parametrize(
    ("trace", "flags", "status", "message"),
    [
        ("", [], 1, "holds no requests"),
        (line(0, [1]) + "oops\n", [], 1, "line 2"),
        (line(0, [1]).replace("512", "-5"), [], 1, '"input_length" must be'),
        (line(0, [1]).replace("512", "511.5"), [], 1, '"input_length" must be'),
        (line(0, [2.0**60]), [], 1, '"hash_ids" must be'),
        ("[\n" + line(0, [1]) + "]\n", [], 1, "JSON array"),
        (line(0, [1]).replace("512", "9000"), [], 1, "need 18 hash ids"),
        (line(0, [1]) + line(1, [1])[:30] + "\n" + line(2, [1]), [], 1, "line 2"),
        (line(0, [1]) + line(None, [1]), [], 1, 'line 2 is not a request of a trace: it has no "timestamp"'),
        (line("noon", [1]), [], 1, '"timestamp" must be'),
        (line(0, [1], session_id="a", delay=-1), [], 1, '"delay" must be'),
        (line(None, [1], session_id="a", delay=2e11) * 3, [], 1, "over ten years"),
        ('{"text_input": "Hello"}\n', [], 1, "holds a prompt's text"),
        ('{"schema": "dynamo.agentic_mooncake", "version": 2}\n', [], 1, "only dynamo.request.trace.v1"),
        (line(0, range(9), size=16) * 2 + line(0, range(5), size=99), [], 1, "line 3 .* 31 hash ids of 16 tokens"),
        (line(0, [1]), ["--sessions", 2, "--in-flight", 2], 2, "not both"),
        (line(0, [1]), ["--duration", 0], 2, "--duration"),
        (line(0, [1]), ["--policy", "best"], 2, "round-robin"),
        (line(0, [1]), ["--workers", 0], 2, "--workers"),
        (line(0, [1]), ["--cache-tokens", 100], 2, "less than one block"),
        (line(0, [1]), ["--sweep-workers", "2,x"], 2, '"x" is not a number'),
        (line(0, [1]), ["--workload", "chat"], 2, "either --trace"),
        (line(0, [1]), ["--html", "/no/such/folder/page"], 1, "cannot write the report"),
    ],
)
def test_bad_input_is_named(trace, flags, status, message):
    result = kvatlas("simulate", "--trace", "-", *flags, stdin=trace)
    assert (result.returncode, bool(re.search(message, result.stderr))) == (status, True), result.stderr
