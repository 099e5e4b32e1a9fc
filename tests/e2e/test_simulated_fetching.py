"""What fetching from peers does for real and generated traffic, in the simulator's virtual time."""

import statistics

import pytest
from harness import data_set, kvatlas, sanitizer
from simulator import simulate

pytestmark = pytest.mark.skipif(sanitizer() is not None, reason="long simulations on one thread")
HOST = ("--host-cache-tokens", 1 << 20)
TOKENS_A_GIGABIT = 1e9 / 8 / (128 << 10)


def mean(figure, *flags, seeds=(1, 2)):
    runs = [simulate("--policy", "default", *flags, "--seed", seed)["policies"]["default"] for seed in seeds]
    return statistics.mean(run[figure] for run in runs)


def agents(sessions):
    return "--trace", data_set("claude-code-sessions.jsonl.zst"), "--sessions", sessions, "--duration", "40m"


def test_a_fast_link_lets_agents_pass_busy_workers():
    without, linked = (mean("ttft_mean_s", *agents(48), *HOST, "--fetch-rate", rate) for rate in (0, 80000))
    assert linked <= 0.82 * without


@pytest.mark.parametrize("traffic", [48, 128, "chat", "agents", "hot-prefix", "bursts"])
def test_no_link_does_harm(traffic):
    flags = (*(agents(traffic) if isinstance(traffic, int) else ("--workload", traffic)), *HOST)
    seeds = range(1, 7) if traffic == 128 else (1, 2)  # near the knee, one run differs from the next by several percent
    without = mean("latency_mean_s", *flags, seeds=seeds)
    for gigabits in (1, 10, 25, 200):
        assert (
            mean("latency_mean_s", *flags, "--fetch-rate", gigabits * TOKENS_A_GIGABIT, seeds=seeds) <= 1.03 * without
        )


@pytest.mark.parametrize("sessions", [48, 96])
def test_a_drained_workers_conversations_keep_their_hits(sessions):
    flags = (*agents(sessions), "--host-cache-tokens", 1 << 21, "--drain-at", "20m")
    assert mean("hits_kept_after_drain", *flags, "--fetch-rate", 80000) >= 0.9
    assert mean("hits_kept_after_drain", *flags) < 0.5


def test_the_conclusion_says_whether_the_network_pays():
    def answer(rate):
        text = kvatlas("simulate", "--workload", "agents", "--policy", "default", *HOST, "--fetch-rate", rate).stdout
        return text.split("Does the network pay?")[1].split()[0]

    assert (answer(100000), answer(1000)) == ("Yes.", "Hardly.")
    result = kvatlas("simulate", "--workload", "agents", "--fetch-rate", 1000)
    assert result.returncode == 2 and "--host-cache-tokens" in result.stderr
