"""Measures the endpoint picker behind a real Envoy, beside the proxy and Envoy alone. Prints one JSON object."""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison import spread, trace_for
from envoy_setup import envoy_command, envoy_config, without_picker
from fleet import Fleet, Server, free_port

CONCURRENCY = 32
ROUNDS = 3
REQUESTS = {"chat": 300, "agents": 100, "branching": 1000}


@dataclass
class Way:
    """Where a client sends its requests, and the processes that then work on them."""

    entrance: Server
    parts: dict[str, Server]


def start_ways(fleet: Fleet) -> dict[str, Way]:
    """Each process has one thread for requests. Envoy speaks TLS to the picker."""
    cert, key = fleet.folder / "tls.crt", fleet.folder / "tls.key"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=picker -addext"
    subprocess.run(
        [*make.split(), "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    picker_port, own_port = free_port(), free_port()
    flags = ["--listen", f"127.0.0.1:{own_port}", "--picker-listen", f"127.0.0.1:{picker_port}", "--nats", fleet.nats]
    flags += ["--threads", "1", "--tls-cert-file", str(cert), "--tls-key-file", str(key)]
    picker = fleet.start(own_port, fleet.build / "bin/kvatlas", "serve", *flags)

    def start_envoy(asks_picker: bool) -> Server:
        port = free_port()
        config = envoy_config(port, picker_port, [int(each.url.rpartition(":")[2]) for each in fleet.engines], cert)
        return fleet.start(port, *envoy_command(config if asks_picker else without_picker(config)))

    gateway, alone, proxy = start_envoy(True), start_envoy(False), fleet.start_kvatlas("--threads", 1)
    for server in (gateway, alone, proxy):
        server.wait_until_serving()
    return {
        "picker": Way(gateway, {"kvatlas": picker, "envoy": gateway}),
        "proxy": Way(proxy, {"kvatlas": proxy}),
        "envoy alone": Way(alone, {"envoy": alone}),
    }


def measure_cpu(fleet: Fleet, ways: dict[str, Way], count: int, **options: object) -> dict[str, Any]:
    """Each round sends the next requests of the trace straight to a spare engine, and then each way."""
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in ways}
    for turn in range(ROUNDS):
        work = {"first": turn * count, "requests": count, "concurrency": CONCURRENCY, **options}
        expected = fleet.stream(fleet.spare_engine, **work)
        for name, way in ways.items():
            fleet.empty_caches()
            before = {part: server.cpu_seconds() for part, server in way.parts.items()}
            run = fleet.stream(way.entrance, **work)
            if run["failed"] or run["digest"] != expected["digest"]:
                raise SystemExit(f"wrong replies through {name}: {run['failure']}")
            runs[name].append(
                run | {part: (server.cpu_seconds() - before[part]) * 1000 / count for part, server in way.parts.items()}
            )

    def total(name: str, field: str) -> int:
        return sum(run[field] for run in runs[name])

    return {
        name: {
            "cpu_ms_per_request": {part: spread([run[part] for run in runs[name]]) for part in way.parts},
            "hit_rate": round(total(name, "cached_tokens") / total(name, "prompt_tokens"), 3),
            "output_tokens_per_request": total(name, "output_tokens") // (ROUNDS * count),
        }
        for name, way in ways.items()
    }


def measure_delay(fleet: Fleet, ways: dict[str, Way], prompt_tokens: int) -> dict[str, Any]:
    """The median time to the first token of a cached chat, sent one at a time."""
    entrances = {"direct": fleet.engines[0]} | {name: way.entrance for name, way in ways.items()}
    work = {"requests": 40, "concurrency": 1, "prompt_tokens": prompt_tokens, "output_tokens": 1}
    rounds = [{name: fleet.stream(server, **work) for name, server in entrances.items()} for _ in range(5)]
    if failures := [run["failure"] for runs in rounds for run in runs.values() if run["failed"]]:
        raise SystemExit(f"requests failed: {failures[0]}")
    return {name: spread([runs[name]["first_token_ms"] for runs in rounds]) for name in entrances}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a quarter of the requests")
    parser.add_argument("--trace", help="a Mooncake-format trace, in place of generated chat")
    parser.add_argument("--agent-trace", help="sessions, in place of generated agents")
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[3] / "build")
    args = parser.parse_args()

    report: dict[str, Any] = {"workloads": []}
    for paced in (False, True):
        with Fleet(args.build, "5ms" if paced else "0") as fleet:
            fleet.start_engines()
            ways = start_ways(fleet)
            for traffic, requests in REQUESTS.items():
                print(f"picker: {traffic}{', paced' * paced}", file=sys.stderr)
                count = max((2 * CONCURRENCY if paced else requests) // (4 if args.quick else 1), CONCURRENCY)
                work = {"workload": traffic, "trace": trace_for(traffic, args) or None, "even_outputs": paced or None}
                report["workloads"].append(
                    {"workload": traffic, "paced": paced} | measure_cpu(fleet, ways, count, **work)
                )
            if not paced:
                report["first_token_ms"] = {size: measure_delay(fleet, ways, size) for size in (500, 50_000)}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
