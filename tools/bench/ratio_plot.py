"""Draws how kvatlas compares with its best peer: a row for each measure, and in it a dot for each workload."""

import math
from typing import Any
from xml.sax.saxutils import escape

from comparison import TRAFFIC
from routing.report import COLOURS

TICKS = (0.5, 1, 2, 4, 8, 16)
ROW = 32


def plot_ratios(results: list[dict[str, Any]], titles: dict[str, str]) -> str:
    rows = {name: [each for each in results if name in each["ratios"]] for name in titles}
    rows = {name: found for name, found in rows.items() if found}
    bottom = 62 + ROW * len(rows)

    def x(ratio: float) -> int:
        return round(350 + 76 * math.log2(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0]))

    def text(left: int, down: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{left}" y="{down}" text-anchor="{anchor}" fill="#333">{escape(words)}</text>'

    def dot(left: int, down: int, traffic: str) -> str:
        return f'<circle cx="{left}" cy="{down}" r="5" fill="{COLOURS[TRAFFIC.index(traffic)]}" fill-opacity="0.8"/>'

    height = bottom + 56
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="13">',
        f'<rect width="760" height="{height}" fill="#fff"/>',
        text(16, 26, "How many times as good kvatlas is as its best peer. The worst workload has its figure."),
    ]
    for tick in TICKS:
        parts.append(f'<path d="M{x(tick)} 44V{bottom - 8}" stroke="{"#333" if tick == 1 else "#e2e2e2"}"/>')
        parts.append(text(x(tick), bottom + 10, f"{tick:g}", "middle"))
    for row, (name, found) in enumerate(rows.items()):
        down = 68 + ROW * row
        ratios = [each["ratios"][name]["median"] for each in found]
        parts.append(text(16, down + 4, titles[name]))
        parts.append(text(x(min(ratios)), down - 9, f"{min(ratios):.1f}", "middle"))
        parts += (
            dot(x(ratio), down, each["workload"].split(",")[0]) for ratio, each in zip(ratios, found, strict=True)
        )
    for place, traffic in enumerate(TRAFFIC):
        parts += [dot(150 + 115 * place, bottom + 36, traffic), text(160 + 115 * place, bottom + 40, traffic)]
    return "\n".join([*parts, "</svg>\n"])
