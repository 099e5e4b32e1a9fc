"""Compares `kvatlas serve` with `python -m dynamo.indexer` on the same ZMQ streams and HTTP queries.

Prints one JSON object, whose ratios are those of the worst workload, against the peer's best setting in each run.

All contenders run side by side and take turns, up to 400 requests at a time: first those requests' queries over 8
connections, then their events from 64 publishers, as fast as they are taken. A phase costs the CPU time of the whole
server process until it is idle again and, for events, until each worker's last one can be queried. Every answer is
checked against a model.
"""

import argparse
import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from comparison import Workload, run_json, spread, workloads, worst_ratios

ROOT = Path(__file__).resolve().parents[3]
# Each ratio, with the work and the cost that it is made from.
MEASURES = {"service_query": ("queries", "query_cpu_s"), "service_ingest": ("events", "ingest_cpu_s")}


@dataclass
class Contender:
    name: str
    command: list[str]
    port: int
    env: dict[str, str] = field(default_factory=dict)


def contenders(args: argparse.Namespace) -> list[Contender]:
    """Ours with its defaults, and then the peer in each configuration that may be its best."""
    found = [Contender("kvatlas", [str(args.build / "bin/kvatlas"), "serve", "--listen", "127.0.0.1:8100"], 8100)]
    cores = len(os.sched_getaffinity(0))
    # The threads of its index, and those of its network runtime. The last pair is its default.
    settings = [(1, 1), (2, 1), (2, cores), (4, cores)]
    for port, (threads, network_threads) in enumerate(settings[2:3] if args.quick else settings, 8101):
        command = [str(args.dynamo_python), "-m", "dynamo.indexer", "--port", str(port), "--threads", str(threads)]
        name = f"TOKIO_WORKER_THREADS={network_threads} dynamo.indexer --threads {threads}"
        found.append(Contender(name, command, port, {"DYN_LOG": "error", "TOKIO_WORKER_THREADS": str(network_threads)}))
    return found


def enter_own_network() -> None:
    """The peer listens on every address, so all of this runs where there is only a loopback interface."""
    if "KVATLAS_BENCH_ISOLATED" not in os.environ:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        if subprocess.run([*unshare, "true"], check=False).returncode:
            sys.exit("dynamo.indexer listens on every address, and no network namespace can be made to hold it")
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {"KVATLAS_BENCH_ISOLATED": "1"})
    set_interface_flags, up = 0x8914, 1
    with socket.socket() as control:
        fcntl.ioctl(control, set_interface_flags, struct.pack("16sH22x", b"lo", up))


def wait_until_listening(contender: Contender, process: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", contender.port)) == 0:
                return
        time.sleep(0.01)
    sys.exit(f"{contender.name} did not start")


@contextlib.contextmanager
def running(everyone: list[Contender]) -> Iterator[list[int]]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("KVATLAS_")}
    env["KVATLAS_LOG"] = "error"
    processes: list[subprocess.Popen[bytes]] = []
    try:
        processes.extend(subprocess.Popen(one.command, env=env | one.env, stdout=sys.stderr) for one in everyone)
        for contender, process in zip(everyone, processes, strict=True):
            wait_until_listening(contender, process)
        yield [process.pid for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def play(args: argparse.Namespace, everyone: list[Contender], workload: Workload) -> Any:
    # The peer is too slow for the whole of a workload.
    share = 1 / 100 if args.quick else 1 / 8
    command = [args.build / "bin/bench_service", workload.traffic, workload.trace, workload.block_size, share]
    with running(everyone) as pids:
        for contender, pid in zip(everyone, pids, strict=True):
            command += [f"http://127.0.0.1:{contender.port}", pid]
        run = run_json(*command)
    return run | {"contenders": {one.name: costs for one, costs in zip(everyone, run["contenders"], strict=True)}}


def measure(args: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    print(f"service: {workload}", file=sys.stderr)
    everyone = contenders(args)
    runs = [play(args, everyone, workload)]
    # Later runs keep only the peer's settings that were its best on some line.
    first = runs[0]["contenders"]
    best = {min(list(first)[1:], key=lambda name: first[name][cost]) for _, cost in MEASURES.values()}
    finalists = [one for one in everyone if one.name in best | {"kvatlas"}]
    runs += [play(args, finalists, workload) for _ in range(1, args.runs)]
    result: dict[str, Any] = {"workload": str(workload)}
    result |= {name: runs[0][name] for name in ("queries", "prompt_tokens", "events", "blocks")}
    rows: dict[str, dict[str, Any]] = {}
    for name in first:
        own = [run["contenders"][name] for run in runs if name in run["contenders"]]
        row = rows[name] = {"wrong_answers": sum(costs["wrong_answers"] for costs in own)}
        for work, cost in MEASURES.values():
            row[f"{work}_per_cpu_s"] = spread([result[work] / costs[cost] for costs in own])
    result["contenders"] = rows
    turns = [run["contenders"] for run in runs]
    result["ratios"] = {
        name: spread([min(each[peer][cost] for peer in best) / each["kvatlas"][cost] for each in turns])
        for name, (_, cost) in MEASURES.items()
    }
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the same on less input")
    parser.add_argument("--trace", default="", help="a Mooncake-format trace, in place of generated chat")
    parser.add_argument("--agent-trace", default="", help="sessions, in place of generated agents")
    parser.add_argument("--runs", type=int, help="how often to run each workload")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="holds bin/kvatlas and bin/bench_service")
    parser.add_argument("--dynamo-python", type=Path, required=True, help="a Python that has ai-dynamo")
    args = parser.parse_args()
    args.runs = args.runs or (1 if args.quick else 3)
    enter_own_network()

    ask_version = "import importlib.metadata as m; print(m.version('ai-dynamo-runtime'))"
    version = subprocess.check_output([args.dynamo_python, "-c", ask_version], text=True).strip()
    results = [measure(args, workload) for workload in workloads(args)]
    report = {"ratios": worst_ratios(results), "versions": {"ai-dynamo": version}, "runs": args.runs}
    print(json.dumps(report | {"workloads": results}))
    if any(result["contenders"]["kvatlas"]["wrong_answers"] for result in results):
        sys.exit("kvatlas gave wrong answers, so its figures do not count")
    return 0


if __name__ == "__main__":
    sys.exit(main())
