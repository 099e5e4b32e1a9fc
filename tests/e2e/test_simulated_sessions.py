"""Sessions in the simulator: each turn waits for the reply to the one before it."""

import pytest
from harness import ROOT, data_set, sanitizer
from simulator import alone, length_s, line, report_alone, sessions, simulate

# A request of one output token then takes one second, whatever is cached.
SECOND_EACH = "--step-ms", 1000, "--decode-ms", 0, "--prefill-rate", 1e12, "--step-prefill-tokens", 1000000


def test_a_delay_runs_from_the_end_of_the_reply():
    trace = sessions(1, turns=3, delay=4000, output=5)
    assert length_s(alone(trace, *SECOND_EACH)) == pytest.approx(3 * 5 + 2 * 4)
    assert length_s(alone(trace, *SECOND_EACH, "--speed", 4)) == pytest.approx(3 * 5 + 2 * 1)
    assert length_s(alone(trace, *SECOND_EACH, "--in-flight", 8)) == pytest.approx(3 * 5)


def test_later_turns_stay_behind_a_first_turn_that_starts_late():
    late = line(60000, [1], session_id="late") + line(None, [1, 2], session_id="late", delay=5000)
    assert length_s(alone(late + line(0, [9]), *SECOND_EACH)) == pytest.approx(60 + 1 + 5 + 1)


def test_turns_with_timestamps_wait_for_a_reply_only_in_sessions():
    trace = line(0, [1], output=9, session_id="a") + line(2000, [1, 2], session_id="a")
    assert length_s(alone(trace, *SECOND_EACH)) == pytest.approx(9, abs=0.01)
    report = report_alone(trace, *SECOND_EACH, "--sessions", 1)
    assert length_s(report["policies"]["default"]) == pytest.approx(9 + 2 + 1)
    assert any("does not say when replies ended" in warning for warning in report["warnings"])


def test_a_recorded_pause_leaves_out_the_time_of_the_reply():
    trace = (ROOT / "tests/golden/traces/dynamo-request-trace.jsonl").read_text()
    assert length_s(alone(trace, *SECOND_EACH, "--sessions", 1)) == pytest.approx(9 + 9.1 + 1 + 20)


@pytest.mark.parametrize(("duration", "finished"), [(99, 1), (102, 2), (199, 2), (202, 3), (500, 3)])
def test_sessions_start_evenly_over_five_minutes(duration, finished):
    figures = alone(sessions(9, turns=2, delay=1e6), *SECOND_EACH, "--sessions", 3, "--duration", duration)
    assert figures["requests"] == finished
    assert figures["requests_per_s"] == pytest.approx(finished / duration)


def test_a_new_session_follows_each_that_ends():
    trace = sessions(3, turns=2, delay=8000)
    assert length_s(alone(trace, *SECOND_EACH, "--sessions", 1)) == pytest.approx(3 * 10)
    figures = alone(trace, *SECOND_EACH, "--sessions", 1, "--duration", 100.5)
    assert (figures["requests"], figures["unfinished_requests"]) == (20, 1)


def test_a_session_that_is_used_again_shares_only_the_system_prompt():
    report = report_alone(sessions(2, turns=2, delay=8000), *SECOND_EACH, "--sessions", 1, "--duration", 100.5)
    figures = report["policies"]["default"]
    assert figures["cached_tokens"] == 512 * (9 * 1 + 10 * 8)
    assert report["pooled_hit_rate"] == figures["hit_rate"]


def test_more_sessions_than_the_trace_has_all_start():
    assert alone(sessions(2, turns=3), "--sessions", 5)["requests"] == 15


def test_the_pooled_cache_sees_the_sessions_interleaved_as_they_ran():
    trace = sessions(20, turns=30, delay=50000, blocks=40)
    flags = "--trace", "-", "--workers", 1, "--cache-tokens", 512 * 200, "--duration", "20m", "--policy", "lmetric"
    few, many = (simulate(*flags, "--sessions", count, stdin=trace) for count in (2, 20))
    assert few["pooled_hit_rate"] > 0.9 and many["pooled_hit_rate"] < 0.4


def test_a_run_in_which_nothing_finishes_has_no_figures():
    report = report_alone(line(0, [1], output=999), "--duration", 1, "--ttft-target", 9)
    figures = report["policies"]["default"]
    assert (figures["requests_per_s"], figures["unfinished_requests"]) == (0, 1)
    assert figures["latency_mean_s"] is figures["hit_rate"] is report["pooled_hit_rate"] is None
    assert report["best_policy"] is report["smallest_fleet"] is None
    assert "No request finished" in report["warnings"][-1]


def test_generated_workloads_have_sessions():
    flags = "--workload", "chat", "--workers", 2, "--policy", "default", "--duration", "20m"
    few, many = (simulate(*flags, "--sessions", count)["policies"]["default"] for count in (10, 40))
    assert many["requests_per_s"] == pytest.approx(4 * few["requests_per_s"], rel=0.2)
    assert few["hit_rate"] > 0.6


@pytest.mark.skipif(sanitizer() == "tsan", reason="ThreadSanitizer takes minutes")
def test_coding_agents_that_outgrow_the_caches_get_fewer_turns_from_other_routers():
    flags = "--trace", data_set("claude-code-sessions.jsonl.zst"), "--duration", "40m", "--policy", "smg,llm-d"
    few, many = (simulate(*flags, "--sessions", count)["policies"] for count in (96, 200))
    for policy in ("smg", "llm-d"):
        assert few[policy]["hit_rate"] > 0.75 > 0.5 > many[policy]["hit_rate"]
        assert many[policy]["requests_per_s"] < few[policy]["requests_per_s"]
