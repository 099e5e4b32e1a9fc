"""Compares kvatlas with its peers. A ratio above 1 means that kvatlas is better than the best of them."""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from comparison import run_json, workloads
from index_peers import IndexBench
from ratio_plot import plot_ratios
from routing import compare as routing
from routing.report import table

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ.get("KVATLAS_BUILD", HERE.parents[1] / "build")) / "bin"
QUICK_COMPARISONS = ("index", "service", "proxy")
COMPARISONS = ("routing", *QUICK_COMPARISONS)
LINES = {
    "routing_turns": "Routing: turns served to 200 agents",
    "routing_chat_ttft": "Routing: mean time to first token on chat",
    "index_throughput": "Index: block operations for each CPU second",
    "index_p50": "Index: median lookup while events are applied",
    "index_p99": "Index: p99 lookup while events are applied",
    "index_memory": "Index: resident bytes for each block held",
    "service_query": "Service: /query requests for each CPU second",
    "service_ingest": "Service: engine events for each CPU second",
    "proxy_cpu": "Proxy: CPU for each streamed request",
    "proxy_cpu_paced": "Proxy: the same with a token every 5 ms",
}


@contextlib.contextmanager
def nats_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = shutil.which("nats-server") or "/usr/sbin/nats-server"
    with subprocess.Popen([program, "-a", "127.0.0.1", "-p", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            yield f"nats://127.0.0.1:{port}"
        finally:
            server.kill()


def through_nats(program: str, *words: object) -> Any:
    with nats_server() as url:
        return run_json(BIN / program, url, *words)


def parts(args: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    trace = args.trace or ""
    passed = ["--quick"] * args.quick + ["--trace", trace, "--agent-trace", args.agent_trace or ""]
    index = IndexBench(BIN / "bench_index", Path(os.environ.get("KVATLAS_INDEX_PEERS", "")), args.quick)
    dynamo = ["--dynamo-python", os.environ.get("KVATLAS_DYNAMO_PYTHON", "")]
    return {
        "routing": lambda: routing.compare(args),
        "index": lambda: index.compare(workloads(args)),
        "service": lambda: run_json(sys.executable, HERE / "service/service_peers.py", *dynamo, *passed),
        "proxy": lambda: run_json(sys.executable, HERE / "proxy/proxy_peers.py", *passed),
        "picker": lambda: run_json(sys.executable, HERE / "picker/picker_cost.py", *passed),
        "removals": lambda: index.removal_shapes(workloads(args)[0]),
        "growth": lambda: run_json(index.program, "growth", trace),
        "extremes": lambda: run_json(index.program, "extremes"),
        "threads": lambda: run_json(index.program, "threads", trace),
        "decisions": lambda: through_nats("bench_fleet", "decisions"),
        "fleet-events": lambda: through_nats("bench_fleet", "events"),
        "publish": lambda: through_nats("bench_publish", *filter(None, [args.trace])),
        "cold-start": lambda: through_nats("bench_sync", "cold-start"),
        "delay": lambda: through_nats("bench_sync", "delay"),
        "churn": lambda: through_nats("bench_sync", "churn", 1 if args.quick else 20),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the same on less input")
    parser.add_argument("--json", action="store_true", help="print one object with every figure")
    parser.add_argument("--trace", metavar="FILE", help="a Mooncake-format trace, in place of generated chat")
    parser.add_argument("--agent-trace", type=Path, metavar="FILE", help="sessions, in place of generated agents")
    parser.add_argument("--ratio-plot", type=Path, metavar="FILE", help="draw each workload's ratios in this SVG file")
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help="by default routing (but not with --quick), index, service and proxy; or picker, removals, growth, "
        "extremes, threads, decisions, fleet-events, publish, cold-start, delay and churn",
    )
    routing.add_arguments(parser)
    # ./run asks which parts will run, so that it installs only their peers.
    parser.add_argument("--list-parts", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args(namespace=argparse.Namespace(build=BIN.parent))
    known = parts(args)
    if unknown := set(args.parts) - set(known):
        parser.error(f"no part is called {unknown.pop()}; there are: {', '.join(known)}")
    chosen = args.parts or (QUICK_COMPARISONS if args.quick else COMPARISONS)
    if args.list_parts:
        print("parts:", *chosen, "")
        return
    os.environ.setdefault("KVATLAS_LOG", "warn")
    os.environ["PYTHONPATH"] = str(HERE)  # the scripts in its subfolders import from it
    try:
        report = {name: known[name]() for name in chosen}
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    except subprocess.CalledProcessError as error:
        sys.exit(f"a benchmark failed: {' '.join(map(str, error.cmd))}")

    ratios: dict[str, float] = {}
    for name in COMPARISONS:
        ratios |= report.get(name, {}).get("ratios", {})
    if args.ratio_plot:
        results = [result for name in QUICK_COMPARISONS for result in report.get(name, {}).get("workloads", [])]
        args.ratio_plot.write_text(plot_ratios(results, LINES))
    if args.json:
        print(json.dumps({"ratios": ratios, **report}))
        return
    if "routing" in report:
        print(table(report["routing"]), end="\n\n")
    for line, ratio in ratios.items():
        print(f"{LINES[line]:<48}{ratio:>6.2f} times as good as the best peer")
    for name in report:
        if name not in COMPARISONS:
            print(f"{name}: {json.dumps(report[name], indent=2)}")


if __name__ == "__main__":
    main()
