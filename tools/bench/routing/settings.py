"""The routers of the routing benchmark, and the settings that are tried for each."""

import json
import math
from dataclasses import dataclass
from typing import Any

from routing.client import Scale

# One worker of the full-sized fleet. These are the defaults of the mock engine and of the simulator.
CACHE_TOKENS = 1 << 20
PREFILL_TOKENS_PER_S = 8000
STEP_S = 0.006
DECODE_S = 0.00035


@dataclass(frozen=True)
class Setting:
    program: str
    flags: list[str]


def program_scheduling(scale: Scale, hold_s: float = 10, miss_cost: float = 1, **changes: object) -> str:
    """vllm-router's own queue for agents. It is told the caches' size and the engines' speed.

    It keeps a paused agent's room for at most `hold_s`, and only while that costs less than a miss. So that it keeps
    room for longer, it can be told that a miss costs `miss_cost` times as much as it does.
    """
    step = scale.replies / scale.speed
    config = {
        "program_scheduling_enable_key": "auto",
        "global_queue": True,
        "token_capacity_per_dp_rank": CACHE_TOKENS // scale.prompts,
        "decode_buffer_tokens": math.ceil(400 / scale.replies),
        "metrics_interval_seconds": 1 / scale.speed,
        "force_resume_timeout_seconds": 300 / scale.speed,
        "paused_retention_ttl_seconds": 1800 / scale.speed,
        "shared_prefix_freshness_warmup_seconds": 100 / scale.speed,
        "max_acting_ttl_seconds": hold_s / scale.speed,
        "prefill_cost_model": {
            "intercept_seconds": STEP_S * step,
            "linear_seconds_per_1k_tokens": miss_cost * 1000 * scale.prompts / PREFILL_TOKENS_PER_S / scale.speed,
            "quadratic_seconds_per_1k_tokens_squared": 0,
            "decode_throughput_alpha": 0.03,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": STEP_S * step,
            "batch_step_seconds_per_request": DECODE_S * step,
            "context_step_seconds_per_token": 0,
        },
    }
    as_one_word = json.dumps(config | changes, separators=(",", ":"))
    return f"--enable-program-scheduling --program-scheduling-config-json {as_one_word}"


def all_settings(scale: Scale, workers: int) -> dict[str, Setting]:
    """A name is the program's, and after a slash what differs from its defaults."""
    cache_characters = 4 * CACHE_TOKENS // scale.prompts
    tight = "--balance-abs-threshold 2 --balance-rel-threshold 1.2"
    sticky = "--balance-abs-threshold 1000 --balance-rel-threshold 100"
    capped = f"--max-concurrent-requests {4 * workers} --queue-size 4096 --queue-timeout-secs 1800"
    by_session = "--routing-key-headers x-session-id"
    tuned: dict[str, Any] = {
        "miss_cost": 30,
        "stats_window_size": 20,
        "max_segment_rounds": 100,
        "global_queue": False,
        "binding_strategy": "least_program_count",
        "metrics_interval_seconds": 4 / scale.speed,
    }
    flags = {
        "kvatlas": f"--queue-timeout {300_000 / scale.speed:.0f}ms",
        "kvatlas/no-queue": "--no-queue",
        "smg": "",
        "smg/match-0.1": "--cache-threshold 0.1",
        "smg/match-0.6": "--cache-threshold 0.6",
        "smg/tight": tight,
        "smg/sticky": sticky,
        "smg/small-tree": f"--max-tree-size {workers * cache_characters} --eviction-interval-secs 1",
        "smg/capped": capped,
        "smg/least-load": "--policy least_load",
        "smg/by-session": f"--policy manual --assignment-mode min_load {by_session}",
        "vllm-router": "",
        "vllm-router/match-0.1": "--cache-threshold 0.1",
        "vllm-router/match-0.6": "--cache-threshold 0.6",
        "vllm-router/tight": tight,
        "vllm-router/small-tree": f"--max-tree-size {cache_characters} --eviction-interval-secs 1",
        "vllm-router/by-session": "--policy sticky_least_loaded",
        "vllm-router/programs": program_scheduling(scale),
        "vllm-router/programs-30s": program_scheduling(scale, 30, **tuned),
        "vllm-router/programs-60s": program_scheduling(scale, 60, **tuned),
        "vllm-router/programs-120s": program_scheduling(scale, 120, **tuned),
    }
    return {name: Setting(name.partition("/")[0], words.split()) for name, words in flags.items()}


# The settings that are compared by default, because they did best when all were tried.
BEST = {
    "agents": ["kvatlas", "kvatlas/no-queue", "smg", "vllm-router", "vllm-router/programs-60s"],
    "chat": ["kvatlas", "kvatlas/no-queue", "smg", "vllm-router"],
}
