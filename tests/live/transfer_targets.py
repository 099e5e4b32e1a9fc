"""Reads the output of `kvatlas bench transfer --json`, and fails if a figure misses its target."""

import json
import sys

LEAST_SHARE_BY_BLOCKS = {256: 0.90, 16: 0.82}
MOST_SLOWDOWN = 0.05
LEAST_DISK_SHARE = 0.85


def verdicts(report):
    yield report["gpu"], report["hardware"]
    for row in report["scattered"]:
        ours, least = row["methods"]["kvatlas"], LEAST_SHARE_BY_BLOCKS[row["blocks"]]
        name = f"{row['direction']}, {row['blocks']} blocks of {row['piece_bytes'] >> 10} KiB pieces"
        yield ours["share"] >= least, f"{name}: {ours['share']:.1%} of the ceiling (at least {least:.0%})"
        slowdown = ours.get("product_slowdown", float("nan"))  # absent without cuBLAS
        yield slowdown <= MOST_SLOWDOWN, f"{name}: a product slows by {slowdown:.1%} (at most {MOST_SLOWDOWN:.0%})"
    share = report["disk"]["share"]
    yield share >= LEAST_DISK_SHARE, f"disk to device: {share:.1%} of raw reads (at least {LEAST_DISK_SHARE:.0%})"


if __name__ == "__main__":
    results = list(verdicts(json.load(sys.stdin)))
    for met, text in results:
        print("ok    " if met else "MISSED", text)
    sys.exit(not all(met for met, _ in results))
