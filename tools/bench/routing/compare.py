"""Runs each router before mock engines of its own."""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fleet import PEERS, Fleet, Server

from routing import report, traffic
from routing.client import Scale, play
from routing.settings import BEST, CACHE_TOKENS, DECODE_S, PREFILL_TOKENS_PER_S, STEP_S, Setting, all_settings

# Beyond any of these, a run's figures tell of the machine as well as of the router.
MAX_LOST_TIME = 0.02
MAX_ROUTER_BUSY = 0.5
MAX_DELAY_SHARE = 0.1


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",") if word]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the part routing").add_argument
    add("--plot", type=Path, metavar="FILE", help="write turns served against sessions to this SVG file")
    add("--sessions", type=counts, metavar="N,...", help="agents at once; by default 96,128,160,200,300")
    add("--no-chat", action="store_true", help="run only the agents")
    add("--routers", metavar="NAME,...", help="the routers and settings, or `all`; by default each at its best")
    add("--workers", type=int, default=8, metavar="N", help="engines behind each router (default 8)")
    add("--minutes", type=float, default=40, metavar="N", help="a run's length for the full-sized fleet (default 40)")
    add("--shrink", type=int, default=32, choices=[1, 2, 4, 8, 16, 32], help="divide all sizes by this (default 32)")
    add("--at-once", type=int, default=5, metavar="N", help="routers that run at the same time (default 5)")
    add("--speed", type=float, metavar="X", help="let time pass this many times as fast (default 10)")


def start_router(fleet: Fleet, setting: Setting) -> Server:
    if setting.program == "kvatlas":
        return fleet.start_kvatlas(*setting.flags)
    # smg polls the engines' load every 10 s by default, and this is as often as it can.
    polling = ["--load-monitor-interval", "1"] if setting.program == "smg" else []
    return fleet.start_peer(PEERS, setting.program, 2, *polling, *setting.flags)


def judge_machine(run: dict[str, Any], lost_time: float, router_s: list[float], duration_s: float) -> dict[str, Any]:
    """`router_s` has, for each thread of the router, the time in which it ran or waited for a CPU."""
    delay_s = run["client_late_s"] + sum(router_s) / max(run["turns"], 1)
    router_busy = max(router_s) / duration_s
    return {
        "engines_lost_time": round(lost_time, 4),
        "router_busy": round(router_busy, 2),
        "delay_per_turn_s": round(delay_s, 3),
        "was_bottleneck": lost_time > MAX_LOST_TIME
        or router_busy > MAX_ROUTER_BUSY
        or delay_s > MAX_DELAY_SHARE * run["mean_latency_s"],
    }


def run_together(
    args: argparse.Namespace, scale: Scale, settings: list[Setting], sessions: list[traffic.Session], count: int | None
) -> list[dict[str, Any]]:
    duration_s = args.minutes * 60
    # One step of a shrunken engine stands for `shrink` real ones.
    step_ms = 1000 * scale.replies / scale.speed
    pace = {
        "decode_time": f"{DECODE_S * step_ms:f}ms",
        "prefill_rate": PREFILL_TOKENS_PER_S * scale.speed / scale.prompts,
        "cache_tokens": CACHE_TOKENS // scale.prompts,
    }
    with ExitStack() as stack:
        fleets = [stack.enter_context(Fleet(args.build, f"{STEP_S * step_ms:f}ms")) for _ in settings]
        for fleet, setting in zip(fleets, settings, strict=True):
            fleet.start_engines(args.workers, events=setting.program == "kvatlas", **pace)
        routers = [start_router(fleet, setting) for fleet, setting in zip(fleets, settings, strict=True)]
        for router in routers:
            router.wait_until_serving()
        time.sleep(1)  # A peer serves as soon as it has registered the first of its workers.
        before = [router.busy_seconds() for router in routers]
        with ProcessPoolExecutor(len(routers)) as clients:
            futures = [clients.submit(play, each.url, sessions, count, scale, duration_s) for each in routers]
            runs = [future.result() for future in futures]
        for run, fleet, router, earlier in zip(runs, fleets, routers, before, strict=True):
            lost_s = sum(engine.metric("kvatlas_mock_lost_seconds_total") for engine in fleet.engines) * scale.speed
            busy_s = [(now - earlier.get(thread, 0)) * scale.speed for thread, now in router.busy_seconds().items()]
            run["machine"] = judge_machine(run, lost_s / args.workers / duration_s, busy_s, duration_s)
    return runs


def compare(args: argparse.Namespace) -> dict[str, Any]:
    """Raises ValueError for bad arguments and bad traces."""
    scale = Scale(args.shrink, args.shrink, args.speed or (60 if args.quick else 10))
    session_counts = args.sessions if args.sessions is not None else [200] if args.quick else [96, 128, 160, 200, 300]
    if min(scale.speed, args.minutes, args.workers, args.at_once, *session_counts) <= 0:
        raise ValueError("--speed, --minutes, --workers, --at-once and --sessions must be above 0")
    known = all_settings(scale, args.workers)
    chosen = list(known) if args.routers == "all" else args.routers.split(",") if args.routers else []
    if unknown := set(chosen) - set(known):
        raise ValueError(f"no router is called {unknown.pop()}; there are: {', '.join(known)}")
    agents = traffic.read_sessions(args.agent_trace) if args.agent_trace else traffic.generate_agents()
    chats = (
        traffic.read_sessions(Path(args.trace))
        if args.trace
        else traffic.generate_chats(args.workers, args.minutes * 60)
    )

    def run_all(workload: str, sessions: list[traffic.Session], count: int | None) -> dict[str, Any]:
        names, runs = chosen or BEST[workload], {}
        for first in range(0, len(names), args.at_once):
            batch = names[first : first + args.at_once]
            results = run_together(args, scale, [known[name] for name in batch], sessions, count)
            for name, run in zip(batch, results, strict=True):
                runs[name] = run | {"flags": " ".join(known[name].flags)}
                print("routing:", report.row(report.title(count), name, run), file=sys.stderr)
        return runs

    found: dict[str, Any] = {
        "fleet": {"workers": args.workers, "minutes": args.minutes, "shrink": args.shrink, "speed": scale.speed},
        "agents": {str(count): run_all("agents", agents, count) for count in session_counts},
        "chat": {} if args.no_chat or args.quick else run_all("chat", chats, None),
    }
    found["ratios"] = report.ratios(found)
    if args.plot:
        args.plot.write_text(report.plot(found))
    return found
