"""What the queue does for real and generated traffic, in the simulator's virtual time."""

import functools
import itertools

import pytest
from harness import data_set, sanitizer
from simulator import simulate

pytestmark = pytest.mark.skipif(sanitizer() is not None, reason="long simulations on one thread")


def default_policy(*flags):
    return simulate("--policy", "default", *flags)["policies"]["default"]


@functools.cache
def coding_agents(sessions, *flags):
    trace = data_set("claude-code-sessions.jsonl.zst")
    return default_policy("--trace", trace, "--sessions", sessions, "--duration", "40m", *flags)


@pytest.mark.parametrize("flags", [(), ("--no-stream",)])
def test_too_many_agents_keep_their_hits_and_their_throughput(flags):
    queued, at_once = coding_agents(200, *flags), coding_agents(200, "--no-queue", *flags)
    assert queued["requests_per_s"] >= 2.5 * at_once["requests_per_s"] and queued["hit_rate"] >= 0.78
    assert 0 < queued["wait_mean_s"] < queued["wait_p99_s"] <= 300 and at_once["wait_p99_s"] == 0


def test_more_agents_never_get_much_less_done():
    rates = [coding_agents(sessions)["requests_per_s"] for sessions in (48, 96, 128, 160, 200, 250, 300)]
    assert all(rate >= 0.95 * best for rate, best in zip(rates, itertools.accumulate(rates, max), strict=True))


@pytest.mark.parametrize(("sessions", "allowed"), [(48, 1.05), (96, 1.05), (128, 1.1)])
def test_agents_that_fit_are_not_slowed(sessions, allowed):
    assert (
        coding_agents(sessions)["latency_mean_s"] <= allowed * coding_agents(sessions, "--no-queue")["latency_mean_s"]
    )


def test_two_replicas_keep_most_of_the_gain():
    at_once, one, two = (
        coding_agents(200, *flags)["requests_per_s"] for flags in (["--no-queue"], [], ["--replicas=2"])
    )
    assert two - at_once >= 0.9 * (one - at_once)


def test_a_host_tier_that_holds_the_conversations_makes_waiting_rare():
    assert coding_agents(160, "--host-cache-tokens", 8 << 20)["wait_mean_s"] < coding_agents(160)["wait_mean_s"] / 4


def test_no_request_waits_beyond_the_timeout():
    assert 19 < coding_agents(200, "--queue-timeout", "20s")["wait_p99_s"] < 20.1


def is_no_slower(*flags):
    return default_policy(*flags)["latency_mean_s"] <= 1.02 * default_policy(*flags, "--no-queue")["latency_mean_s"]


@pytest.mark.parametrize("speed", [0.6, 1.5, 2])
def test_production_chat_is_not_slowed(speed):
    assert is_no_slower("--trace", data_set("mooncake-conversation.jsonl"), "--speed", speed)


@pytest.mark.parametrize("name", ["hot-prefix", "no-reuse", "long-outputs", "bursts", "agents", "documents", "chat"])
def test_no_generated_workload_is_slowed(name):
    assert is_no_slower("--workload", name)
