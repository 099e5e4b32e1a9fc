"""What the comparisons with the peers share."""

import argparse
import json
import subprocess
from dataclasses import dataclass
from statistics import median
from typing import Any

# workload.hpp defines them.
TRAFFIC = ("chat", "chat-random", "agents", "branching", "filling")


@dataclass(frozen=True)
class Workload:
    traffic: str
    trace: str  # empty for generated traffic
    block_size: int

    def __str__(self) -> str:
        return f"{self.traffic}, {self.block_size}"


def trace_for(traffic: str, args: argparse.Namespace) -> str:
    return str({"agents": args.agent_trace, "branching": None}.get(traffic, args.trace) or "")


def workloads(args: argparse.Namespace) -> list[Workload]:
    return [Workload(traffic, trace_for(traffic, args), size) for traffic in TRAFFIC for size in (16, 64)]


def run_json(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(word) for word in command]))


def spread(values: list[float]) -> dict[str, float]:
    figures = {"median": median(values), "min": min(values), "max": max(values)}
    return {name: round(figure, 3) for name, figure in figures.items()}


def worst_ratios(results: list[dict[str, Any]]) -> dict[str, float]:
    """Each measure's lowest median over the results, one of which stands for each workload."""
    names = dict.fromkeys(name for result in results for name in result["ratios"])
    return {name: min(each["ratios"][name]["median"] for each in results if name in each["ratios"]) for name in names}
