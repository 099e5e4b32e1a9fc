"""Compares the proxy's CPU time for each streamed request with that of smg and vllm-router. Prints one JSON object."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from comparison import spread, trace_for, worst_ratios
from fleet import PEERS, Fleet, Server

HERE = Path(__file__).resolve().parent
CONCURRENCY = 32
STREAMS = 2000
# The requests of one round with workers at full speed. The block size and the state of the caches hardly matter here.
REQUESTS = {"chat": 600, "agents": 200, "branching": 2000}
ON_TEXT = "kvatlas, on text"
# These turn off what is optional on a request's path.
LEAN = {"smg": ["--disable-load-monitoring", "--disable-worker-overload-protection"], "vllm-router": []}


def start_routers(fleet: Fleet, peers: Path, quick: bool) -> dict[str, Server]:
    """Each router runs with one thread and with one for each core. A quick run has only the best of each side."""
    routers = {}
    for threads in [1] if quick else sorted({1, len(os.sched_getaffinity(0))}):
        setting = f"{threads} thread{'s' * (threads > 1)}"
        for name in ["smg"] if quick else LEAN:
            routers[f"{name}, {setting}"] = fleet.start_peer(peers, name, threads, *LEAN[name])
        routers[f"kvatlas, {setting}"] = fleet.start_kvatlas("--threads", threads)
    if not quick:
        routers[ON_TEXT] = fleet.start_kvatlas_on_text()
    for router in routers.values():
        router.wait_until_serving()
    return routers


def compare_cpu(fleet: Fleet, routers: dict[str, Server], rounds: int, count: int, **options: object) -> dict[str, Any]:
    """Each round sends the next requests of the trace straight to a spare engine, and then through each router."""
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in routers}
    names = list(routers)
    for turn in range(rounds):
        work = {"first": turn * count, "requests": count, "concurrency": CONCURRENCY, **options}
        expected = fleet.stream(fleet.spare_engine, **work)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            fleet.empty_caches()
            before = routers[name].cpu_seconds()
            run = fleet.stream(routers[name], **work)
            run["cpu_ms"] = (routers[name].cpu_seconds() - before) * 1000 / count
            run["right"] = run["failed"] == 0 and run["digest"] == expected["digest"]
            runs[name].append(run)
            print(f"proxy: round {turn + 1}, {name}: {run['cpu_ms']:.2f} ms {run['failure']}", file=sys.stderr)

    def total(name: str, field: str) -> int:
        return sum(run[field] for run in runs[name])

    return {
        name: {
            "cpu_ms_per_request": spread([run["cpu_ms"] for run in runs[name]]),
            "replies_right": all(run["right"] for run in runs[name]),
            "hit_rate": round(total(name, "cached_tokens") / max(total(name, "prompt_tokens"), 1), 3),
            "prompt_tokens_per_request": total(name, "prompt_tokens") // (rounds * count),
            "output_tokens_per_request": total(name, "output_tokens") // (rounds * count),
            "client_reads_per_request": total(name, "reads") // (rounds * count),
            "peak_mb": round(routers[name].peak_megabytes()),
        }
        for name in names
    }


def ratio(results: dict[str, Any]) -> dict[str, float]:
    cpu = {name: result["cpu_ms_per_request"]["median"] for name, result in results.items() if name != ON_TEXT}
    ours = min(ms for name, ms in cpu.items() if name.startswith("kvatlas"))
    return spread([min(ms for name, ms in cpu.items() if not name.startswith("kvatlas")) / ours])


def compare(args: argparse.Namespace, paced: bool) -> list[dict[str, Any]]:
    """Fast workers show the routers' own cost. With paced ones, every router pays the kernel for each token."""
    results = []
    with Fleet(args.build, "5ms" if paced else "0") as fleet:
        fleet.start_engines()
        routers = start_routers(fleet, args.peers, args.quick)
        for traffic, requests in REQUESTS.items():
            count = 2 * CONCURRENCY if paced else requests
            count = max(count // 4, CONCURRENCY) if args.quick else count
            # Replies of equal length keep a paced round at its full number of streams to the end.
            work = {"workload": traffic, "trace": trace_for(traffic, args) or None, "even_outputs": paced or None}
            found = compare_cpu(fleet, routers, 1 if args.quick else 3, count, **work)
            ratios = {"proxy_cpu_paced" if paced else "proxy_cpu": ratio(found)}
            results.append({"workload": traffic, "paced": paced, "ratios": ratios, "routers": found})
    return results


def first_token_delay(build: Path) -> dict[str, Any]:
    """The median time to the first token of a cached 50,000-token chat, sent one at a time."""
    with Fleet(build, step="0") as fleet:
        fleet.start_engines()
        paths = {
            "direct": fleet.engines[0],
            "tokenizing": fleet.start_kvatlas(),
            "on_text": fleet.start_kvatlas_on_text(),
        }
        work = {"requests": 40, "concurrency": 1, "prompt_tokens": 50_000, "output_tokens": 1}
        rounds = [{name: checked(fleet.stream(path, **work)) for name, path in paths.items()} for _ in range(5)]
    times = {name: [runs[name]["first_token_ms"] for runs in rounds] for name in paths}
    direct = times.pop("direct")
    added = {f"added_{name}": spread([a - b for a, b in zip(ms, direct, strict=True)]) for name, ms in times.items()}
    return {"direct": spread(direct)} | added


def many_streams(build: Path) -> dict[str, Any]:
    """The router's peak resident memory while it relays all the streams at once."""
    with Fleet(build, step="20ms") as fleet:
        fleet.start_engines()
        router = fleet.start_kvatlas()
        work = {"requests": STREAMS, "concurrency": STREAMS, "prompt_tokens": 4000, "output_tokens": 400}
        run = checked(fleet.stream(router, **work))
        return {"open_at_once": run["most_streams"], "peak_mb": round(router.peak_megabytes())}


def checked(run: dict[str, Any]) -> dict[str, Any]:
    if run["failed"]:
        raise SystemExit(f"{run['failed']} requests failed: {run['failure']}")
    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round of each comparison, and nothing else")
    parser.add_argument("--trace", help="a Mooncake-format trace, in place of generated chat")
    parser.add_argument("--agent-trace", help="sessions, in place of generated agents")
    parser.add_argument("--build", type=Path, default=HERE.parents[2] / "build", help="has kvatlas and bench_proxy")
    parser.add_argument("--peers", type=Path, default=PEERS, help="a Python environment for requirements.txt")
    args = parser.parse_args()
    if not (args.peers / "bin/smg").exists():
        parser.error(f"{args.peers} lacks the peers; `./run bench` installs them")

    comparisons = compare(args, paced=False) + compare(args, paced=True)
    versions = (HERE / "requirements.txt").read_text().split()
    report = {"ratios": worst_ratios(comparisons), "versions": versions, "workloads": comparisons}
    if not args.quick:
        report["first_token_ms"] = first_token_delay(args.build)
        report["streams"] = many_streams(args.build)
    print(json.dumps(report))
    ours = [result for each in comparisons for name, result in each["routers"].items() if name.startswith("kvatlas")]
    return int(not all(result["replies_right"] for result in ours))


if __name__ == "__main__":
    sys.exit(main())
