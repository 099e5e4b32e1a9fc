"""What the comparisons with the peers share."""

from statistics import median

WORKLOADS = [(block_size, placement) for block_size in (16, 64) for placement in ("random", "prefix-aware")]


def spread(values: list[float]) -> dict[str, float]:
    figures = {"median": median(values), "min": min(values), "max": max(values)}
    return {name: round(figure, 3) for name, figure in figures.items()}
