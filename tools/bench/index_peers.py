"""Plays one recorded operation stream through our index and the peers' released ones, each in a process of its own."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison import Workload, run_json, spread, worst_ratios

PEERS = ("smg-chain", "dynamo-compressed", "dynamo-tree", "dynamo-positional")
ALLOCATORS = ("system", "mimalloc")
# Each ratio is the best peer's figure over ours. Less is better in all of them.
MEASURES = {
    "index_throughput": "ns_per_operation",
    "index_p50": "p50_us",
    "index_p99": "p99_us",
    "index_memory": "bytes_per_block",
}

TIMES = ("ns_per_operation", "p50_us", "p99_us")

Figures = dict[str, float]


@dataclass
class IndexBench:
    program: Path  # bench_index
    peers: Path  # the folder of the Rust harness's programs
    quick: bool

    def record(self, file: Path, workload: Workload, order: str = "tail-first") -> Figures:
        share = 1 / 6 if self.quick else 1
        words = (workload.traffic, workload.trace, workload.block_size, share, order)
        size: Figures = run_json(self.program, "record", file, *words)
        return size

    def play(self, file: Path, size: Figures, name: str, removals: str = "joined", latency: bool = True) -> Figures:
        contender, _, allocator = name.partition("/")
        start = [self.peers / allocator, contender] if allocator else [self.program, "play"]
        result = run_json(*start, file, "throughput", removals)
        if name == "kvatlas" and result["wrong"]:
            sys.exit("kvatlas gave wrong answers, so its figures do not count")
        figures = {
            "ns_per_operation": result["cpu_s"] * 1e9 / size["operations"],
            "bytes_per_block": result["resident_bytes"] / size["held_blocks"],
            "wrong_answers": result["wrong"],
        }
        return figures | (run_json(*start, file, "latency", removals) if latency else {})

    def compare_on(self, file: Path, size: Figures, workload: Workload, peers: list[str]) -> dict[str, Any]:
        print(f"index: {workload}", file=sys.stderr)
        first = {name: self.play(file, size, name) for name in ["kvatlas", *peers]}
        # Later rounds leave out the peers that were not close to the best one in any time. Memory does not vary.
        margin = 1 if self.quick else 4 / 3
        best = {figure: min(first[name][figure] for name in peers) for figure in TIMES}
        close = [name for name in peers if any(first[name][figure] <= margin * best[figure] for figure in best)]
        rounds = [first] + [
            {name: self.play(file, size, name) for name in ["kvatlas", *close]} for _ in range(2 if self.quick else 4)
        ]
        rows = {
            name: {figure: spread([each[name][figure] for each in rounds if name in each]) for figure in first[name]}
            for name in first
        }
        winners = {ratio: min(peers, key=lambda name: rows[name][MEASURES[ratio]]["median"]) for ratio in MEASURES}
        ratios = {
            ratio: spread(
                [each[winners[ratio]][figure] / each["kvatlas"][figure] for each in rounds if winners[ratio] in each]
            )
            for ratio, figure in MEASURES.items()
        }
        return {"workload": str(workload), **size, "contenders": rows, "best_peers": winners, "ratios": ratios}

    def compare(self, workloads: list[Workload]) -> dict[str, Any]:
        # A quick run has time only for the peer that is best in the full one.
        peers = [f"{peer}/{allocator}" for peer in PEERS[: 1 if self.quick else None] for allocator in ALLOCATORS]
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as recorders:
            files = [Path(folder) / str(workload) for workload in workloads]
            sizes = list(recorders.map(self.record, files, workloads))
            results = [self.compare_on(*each, peers) for each in zip(files, sizes, workloads, strict=True)]
        return {"ratios": worst_ratios(results), "workloads": results}

    def removal_shapes(self, workload: Workload) -> dict[str, Any]:
        """Our index and the quickest peer's, by the way that removals reach them."""
        names = ("kvatlas", "smg-chain/system", "smg-chain/mimalloc")
        shapes = {
            "joined": ("tail-first", "joined"),
            "single": ("tail-first", "single"),
            "head_first": ("head-first", "joined"),
        }
        report = {}
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "stream"
            for shape, (order, removals) in shapes.items():
                print(f"index: {shape} removals", file=sys.stderr)
                size = self.record(file, workload, order)
                rounds = [{name: self.play(file, size, name, removals, False) for name in names} for _ in range(5)]
                report[shape] = {
                    name: {figure: spread([each[name][figure] for each in rounds]) for figure in rounds[0][name]}
                    for name in names
                }
        return report
