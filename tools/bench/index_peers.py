"""Plays one recorded operation stream through our index and the peers' released ones, each in a process of its own."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison import WORKLOADS, spread

PEERS = ("smg-chain", "dynamo-compressed", "dynamo-tree", "dynamo-positional")
ALLOCATORS = ("system", "mimalloc")
# Each ratio is the best peer's figure over ours. Less is better in all three.
MEASURES = {"index_throughput": "ns_per_operation", "index_p99": "p99_us", "index_memory": "bytes_per_block"}

Figures = dict[str, float]


def run_json(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(word) for word in command]))


@dataclass
class IndexBench:
    program: Path  # bench_index
    peers: Path  # the folder of the Rust harness's programs
    trace: str  # a file, or a number of requests to generate
    cache_tokens: int
    runs: int

    def record(self, file: Path, block_size: int, placement: str, order: str = "tail-first") -> Figures:
        blocks = self.cache_tokens // block_size
        size: Figures = run_json(self.program, "record", self.trace, file, block_size, blocks, placement, order)
        return size

    def play(self, file: Path, size: Figures, name: str, removals: str = "single", latency: bool = True) -> Figures:
        contender, _, allocator = name.partition("/")
        start = [self.peers / allocator] if allocator else [self.program, "play"]
        result = run_json(*start, file, contender, "throughput", removals)
        if name == "kvatlas" and result["wrong"]:
            sys.exit("kvatlas gave wrong answers, so its figures do not count")
        figures = {
            "ns_per_operation": result["cpu_s"] * 1e9 / size["operations"],
            "bytes_per_block": result["resident_bytes"] / size["held_blocks"],
            "wrong_answers": result["wrong"],
        }
        return figures | (run_json(*start, file, contender, "latency", removals) if latency else {})

    def compare_on(self, file: Path, block_size: int, placement: str, everyone: list[str]) -> dict[str, Any]:
        print(f"index: block size {block_size}, {placement} placement", file=sys.stderr)
        size = self.record(file, block_size, placement)
        first = {name: self.play(file, size, name) for name in everyone}
        # Later rounds leave out the peers that were not within half again of the best one on any line.
        best = {figure: min(first[name][figure] for name in everyone[1:]) for figure in MEASURES.values()}
        close = [name for name in everyone[1:] if any(first[name][figure] <= 1.5 * best[figure] for figure in best)]
        rounds = [first] + [
            {name: self.play(file, size, name) for name in ["kvatlas", *close]} for _ in range(1, self.runs)
        ]
        rows = {
            name: {figure: spread([each[name][figure] for each in rounds if name in each]) for figure in first[name]}
            for name in everyone
        }
        winners = {ratio: min(close, key=lambda name: rows[name][MEASURES[ratio]]["median"]) for ratio in MEASURES}
        ratios = {
            ratio: spread([each[winners[ratio]][figure] / each["kvatlas"][figure] for each in rounds])
            for ratio, figure in MEASURES.items()
        }
        return {
            "block_size": block_size,
            "placement": placement,
            **size,
            "contenders": rows,
            "best_peers": winners,
            "ratios": ratios,
        }

    def compare(self, allocators: tuple[str, ...] = ALLOCATORS) -> dict[str, Any]:
        everyone = ["kvatlas", *(f"{peer}/{allocator}" for peer in PEERS for allocator in allocators)]
        with tempfile.TemporaryDirectory() as folder:
            workloads = [self.compare_on(Path(folder) / "stream", *workload, everyone) for workload in WORKLOADS]
        ratios = {ratio: min(workload["ratios"][ratio]["median"] for workload in workloads) for ratio in MEASURES}
        return {"ratios": ratios, "workloads": workloads}

    def removal_shapes(self) -> dict[str, Any]:
        """Ours, a plain index with an entry for each block, and the quickest peer, by the way that removals arrive."""
        names = ("kvatlas", "plain", "smg-chain/system", "smg-chain/mimalloc")
        shapes = {
            "batched": ("tail-first", "batched"),
            "single": ("tail-first", "single"),
            "head_first": ("head-first", "batched"),
        }
        report = {}
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "stream"
            for shape, (order, removals) in shapes.items():
                print(f"index: {shape} removals", file=sys.stderr)
                size = self.record(file, 16, "random", order)
                rounds = [
                    {name: self.play(file, size, name, removals, False) for name in names} for _ in range(self.runs)
                ]
                report[shape] = {
                    name: {figure: spread([each[name][figure] for each in rounds]) for figure in rounds[0][name]}
                    for name in names
                }
        return report
