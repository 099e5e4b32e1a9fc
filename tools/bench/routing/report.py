"""Presents the routing benchmark's figures: as ratios, as a table and as a plot."""

import math
from typing import Any
from xml.sax.saxutils import escape

HEADLINE_SESSIONS = "200"
HEADING = f"{'':<14}{'Router':<30}{'Turns':>7}{'Hits':>8}{'TTFT: mean':>12}{'median':>9}{'p99':>9}{'Failed':>8}"
COLOURS = ("#0b6bcb", "#7fb2e5", "#d9730d", "#2e8b57", "#8a4fbf", "#777777")


def title(sessions: object) -> str:
    return "chat" if sessions is None else f"{sessions} agents"


def row(workload: str, name: str, run: dict[str, Any]) -> str:
    ttft = run["ttft_s"]
    text = f"{workload:<14}{name:<30}{run['turns']:>7}{run['hit_rate']:>8.1%}"
    text += f"{ttft['mean']:>10.2f} s{ttft['p50']:>7.2f} s{ttft['p99']:>7.1f} s{run['failed']:>8}"
    return text + (" *" if run.get("machine", {}).get("was_bottleneck") else "")


def table(found: dict[str, Any]) -> str:
    groups = {title(sessions): runs for sessions, runs in found["agents"].items()} | {title(None): found["chat"]}
    runs = [(workload, name, run) for workload, group in groups.items() for name, run in group.items()]
    lines = [HEADING, *(row(*each) for each in runs)]
    lines += (f"{name} failed on {workload}: {run['first_failure']}" for workload, name, run in runs if run["failed"])
    if any(run.get("machine", {}).get("was_bottleneck") for _, _, run in runs):
        lines.append(
            "* This machine, and not the fleet, held the run back. Repeat it with a lower --speed or --at-once."
        )
    return "\n".join(lines)


def ratios(found: dict[str, Any]) -> dict[str, float]:
    """Compares kvatlas with the peer that did best in the same run."""

    def peers(runs: dict[str, Any]) -> list[dict[str, Any]]:
        return [run for name, run in runs.items() if not name.startswith("kvatlas") and run["turns"]]

    result = {}
    if "kvatlas" in (runs := found["agents"].get(HEADLINE_SESSIONS, {})) and peers(runs):
        result["routing_turns"] = runs["kvatlas"]["turns"] / max(run["turns"] for run in peers(runs))
    if "kvatlas" in (runs := found["chat"]) and peers(runs):
        result["routing_chat_ttft"] = (
            min(run["ttft_s"]["mean"] for run in peers(runs)) / runs["kvatlas"]["ttft_s"]["mean"]
        )
    return {name: round(ratio, 2) for name, ratio in result.items()}


def plot(found: dict[str, Any]) -> str:
    """Draws turns served against sessions as SVG, with a line for each router."""
    lines: dict[str, list[tuple[int, int]]] = {}
    for sessions in sorted(map(int, found["agents"])):
        for name, run in found["agents"][str(sessions)].items():
            lines.setdefault(name, []).append((sessions, run["turns"]))
    points = [point for line in lines.values() for point in line]
    most_sessions = max((sessions for sessions, _ in points), default=1)
    tick = 1000 * max(math.ceil(max((turns for _, turns in points), default=0) / 8000), 1)
    top = tick * (max((turns for _, turns in points), default=0) // tick + 1)

    def x(sessions: float) -> int:
        return round(64 + 470 * sessions / most_sessions)

    def y(turns: float) -> int:
        return round(320 - 270 * turns / top)

    def text(left: int, down: int, words: object, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{left}" y="{down}" text-anchor="{anchor}" fill="{colour}">{escape(str(words))}</text>'

    fleet = found["fleet"]
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 370" font-family="sans-serif" font-size="13">',
        '<rect width="760" height="370" fill="#fff"/>',
        text(16, 26, f"Turns served by {fleet['workers']} workers in {fleet['minutes']:g} minutes", "start"),
        text(x(most_sessions / 2), 360, "Agent sessions at once"),
        *(text(x(int(sessions)), 339, sessions) for sessions in found["agents"]),
    ]
    for turns in range(0, top + 1, tick):
        parts.append(f'<path d="M{x(0)} {y(turns)}H{x(most_sessions)}" stroke="#e2e2e2"/>')
        parts.append(text(x(0) - 8, y(turns) + 4, f"{turns:,}", "end"))
    label_y = 0
    # Each name stands at the end of its line, moved down if it would touch the one above.
    for index, (name, line) in sorted(enumerate(lines.items()), key=lambda each: -each[1][1][-1][1]):
        colour = COLOURS[index % len(COLOURS)]
        path = " ".join(f"{x(sessions)},{y(turns)}" for sessions, turns in line)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
        parts += (f'<circle cx="{x(sessions)}" cy="{y(turns)}" r="3.5" fill="{colour}"/>' for sessions, turns in line)
        label_y = max(y(line[-1][1]) + 4, label_y + 16)
        parts.append(text(x(most_sessions) + 12, label_y, name, "start", colour))
    return "\n".join([*parts, "</svg>\n"])
