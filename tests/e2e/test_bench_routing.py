"""The routing benchmark: its traffic, its client, and what it reports. The peers take no part here."""

import itertools
import json
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from harness import ROOT, eventually
from routing import report, traffic
from routing.client import Client, Record, Scale, play, summarize
from routing.compare import judge_machine
from streams import Stream

TURNS = [
    {"session_id": "a", "timestamp": 5000, "input_length": 1024, "output_length": 64, "hash_ids": [0, 1]},
    {"session_id": "b", "timestamp": 7000, "input_length": 600, "output_length": 64, "hash_ids": [0, 2]},
    {"session_id": "a", "delay": 1500, "input_length": 1600, "output_length": 64, "hash_ids": [0, 1, 3, 4]},
]


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "sessions.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + "".join(f"{json.dumps(turn)}\r\n\r\n" for turn in TURNS).encode())
    return path


def metric(engine, name):
    return float(re.findall(rf"^{name}\S* (\S+)", engine.get("/metrics").body.decode(), re.M)[0])


def bench(*arguments):
    command = [sys.executable, ROOT / "tools/bench/run_all.py", "routing", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)


def test_a_later_lap_is_a_new_conversation_under_the_same_system_prompt(trace):
    a, b, a_again = itertools.islice(traffic.endless(traffic.read_sessions(trace)), 3)
    assert [[turn.pause_s for turn in session] for session in (a, b)] == [[0, 1.5], [2]]
    first, second, first_again = (traffic.prompt_of(turn, 32)[0].split() for turn in (*a, a_again[0]))
    assert (len(first), len(second)) == (32, 50)
    assert second[:32] == first
    assert first_again[:16] == first[:16] and first_again[16:] != first[16:]


def test_the_hits_are_those_that_the_engine_counted(stage, trace):
    engine = stage.mock_engine("w", "--no-delay")
    client = Client(engine.url, Scale(32, 32, speed=1000), duration_s=1e9)
    for session_id, session in enumerate(traffic.read_sessions(trace)):
        client.converse(session_id, session)
    run = summarize(client.records, 1e9)
    assert (run["turns"], run["failed"], run["hit_rate"]) == (3, 0, round((32 + 16) / (32 + 50 + 19), 4))
    assert metric(engine, "vllm:prefix_cache_hits_total") == 32 + 16
    assert client.records[1].sent_s >= client.records[0].ended_s + 1.5


def test_a_refused_turn_is_not_served(stage, trace):
    engine = stage.mock_engine("w", model="another")
    run = play(engine.url, traffic.read_sessions(trace), 1, Scale(32, 32, speed=1000), duration_s=3000)
    assert run["turns"] == 0 and run["failed"] > 0
    assert "status 404" in run["first_failure"]


def test_a_starved_turn_counts_in_the_ttft():
    served = Record(sent_s=0, first_token_s=2, ended_s=3, prompt_tokens=100, cached_tokens=25)
    too_late = Record(sent_s=90, first_token_s=94, ended_s=101, prompt_tokens=100, cached_tokens=100)
    run = summarize([served, too_late, Record(sent_s=10)], duration_s=100)
    assert (run["turns"], run["unfinished"], run["hit_rate"]) == (1, 2, 0.25)
    assert run["ttft_s"] == {"mean": 32, "p50": 4, "p99": 90}


def test_a_busy_machine_is_named_as_the_bottleneck():
    run = summarize([Record(0, 1, 10)] * 1000, 100) | {"client_late_s": 0.1}
    assert not judge_machine(run, 0.001, router_s=[30, 30], duration_s=100)["was_bottleneck"]
    assert judge_machine(run, 0.001, router_s=[60, 0], duration_s=100)["was_bottleneck"]
    assert judge_machine(run | {"client_late_s": 2}, 0.001, router_s=[30, 30], duration_s=100)["was_bottleneck"]
    run["machine"] = judge_machine(run, lost_time=0.1, router_s=[30, 30], duration_s=100)
    assert "This machine, and not the fleet" in report.table({"agents": {"8": {"kvatlas": run}}, "chat": {}})


def test_the_engine_counts_the_time_that_it_did_not_get(stage):
    engine = stage.mock_engine("w", "--step-time", "1ms")
    with Stream(engine, "/v1/completions", {"prompt": [1], "max_tokens": 10**6, "stream": True}) as stream:
        stream.read_until(b"data: ")
        engine.signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            engine.get("/health", timeout=0.5)
        engine.signal(signal.SIGCONT)
        eventually(lambda: metric(engine, "kvatlas_mock_lost_seconds_total") > 0.4)


def test_the_ratios_are_to_the_best_peer():
    turns = {"kvatlas": 600, "kvatlas/no-queue": 900, "smg": 200, "vllm-router/programs": 400}
    runs = {name: {"turns": count, "ttft_s": {"mean": 1200 / count}} for name, count in turns.items()}
    assert report.ratios({"agents": {"200": runs}, "chat": runs}) == {"routing_turns": 1.5, "routing_chat_ttft": 1.5}


def test_a_small_run_reports_and_plots_each_router(tmp_path):
    names = ["kvatlas", "kvatlas/no-queue"]
    size = ["--workers", 2, "--sessions", "2,4", "--minutes", 3, "--speed", 60]
    done = bench(*size, "--routers", ",".join(names), "--json", "--plot", tmp_path / "plot.svg")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)["routing"]
    for runs in (found["agents"]["2"], found["agents"]["4"], found["chat"]):
        assert list(runs) == names
        assert all(run["turns"] > 0 and run["failed"] == 0 for run in runs.values())
    lines = ElementTree.parse(tmp_path / "plot.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [2, 2]


def test_a_bad_trace_is_refused_by_its_line(trace):
    trace.write_text(json.dumps(TURNS[0]) + "\n" + json.dumps(TURNS[1] | {"hash_ids": [0]}))
    done = bench("--agent-trace", trace)
    assert done.returncode == 1
    assert "line 2 is not a Mooncake-format request: it needs one hash id for each 512" in done.stderr
