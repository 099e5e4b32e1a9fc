"""`kvatlas demo`, which runs the broker, the router and mock engines as real processes."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from harness import KVATLAS, eventually, kvatlas

SMALL = ["--workers", 4, "--cache-tokens", 65536]


def report(*arguments):
    result = kvatlas(*arguments, "--json", timeout=900)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def conversations(tmp_path):
    """Five turns of 25 conversations that share their first block. They fit in the four caches, but not in one."""
    lines = []
    for turn in range(5):
        for user in range(25):
            ids = [0, *range(1000 + 100 * user, 1008 + 100 * user + turn)]
            lines.append(
                {"timestamp": len(lines), "input_length": 512 * len(ids), "output_length": 20, "hash_ids": ids}
            )
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_the_demo_doubles_the_hits_and_its_trace_simulates_to_the_same_rate(tmp_path):
    trace = tmp_path / "taken.jsonl"
    demo = report("demo", "--trace-out", trace)
    aware = demo["policies"]["default"]
    assert aware["hit_rate"] >= 2 * demo["policies"]["round-robin"]["hit_rate"]
    assert min(aware["worker_requests"]) >= 0.05 * demo["requests"]
    assert demo["index_check"]["predicted"] == demo["index_check"]["requests"] > 0

    fleet = "--workers", demo["workers"], "--cache-tokens", demo["cache_tokens"]
    simulated = report("simulate", "--trace", trace, *fleet, "--in-flight", demo["in_flight"], "--policy", "default")
    assert simulated["policies"]["default"]["prompt_tokens"] == aware["prompt_tokens"]
    assert simulated["policies"]["default"]["hit_rate"] == pytest.approx(aware["hit_rate"], abs=0.02)


def test_one_at_a_time_every_hit_is_predicted(conversations):
    demo = report("demo", "--trace", conversations, "--in-flight", 1, *SMALL)
    assert [policy["prediction_accuracy"] for policy in demo["policies"].values()] == [1, 1]
    assert demo["policies"]["default"]["hit_rate"] > 0.7


def test_the_settings_of_a_real_fleet_do_not_reach_the_demo(conversations, tmp_path):
    settings = {"KVATLAS_ROUTING_GROUP": "other", "KVATLAS_TRACE_OUT": str(tmp_path / "real")}
    result = kvatlas("demo", "--trace", conversations, *SMALL, env=settings)
    assert "prefix-aware" in result.stdout, result.stderr
    assert not (tmp_path / "real").exists()


def parent_of(process):
    """None if the process has ended."""
    try:
        state, parent = (process / "stat").read_text().rpartition(") ")[2].split()[:2]
    except OSError:
        return None
    return None if state == "Z" else int(parent)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_demo(number):
    with subprocess.Popen([KVATLAS, "demo", "--workers", "2"], stderr=subprocess.PIPE, text=True) as demo:
        assert any("sending" in line for line in demo.stderr)
        children = [process for process in Path("/proc").glob("[0-9]*") if parent_of(process) == demo.pid]
        demo.send_signal(number)
        assert demo.wait(60) != 0
    assert len(children) == 4
    eventually(lambda: not any(map(parent_of, children)))
