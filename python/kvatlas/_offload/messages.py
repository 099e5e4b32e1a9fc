"""The messages that an engine carries between the Scheduler and each Rank, once per step. They can be pickled."""

from dataclasses import dataclass, field


@dataclass
class Outcomes:
    """The background loads that have ended on every rank. Engines expect these from the ranks, which echo them."""

    loaded_requests: set[str] = field(default_factory=set)
    failed_requests: set[str] = field(default_factory=set)
    """Those of them that must start again. With a single cache group, `failed_blocks` is used instead."""
    failed_blocks: set[int] = field(default_factory=set)


@dataclass
class Step:
    """From the scheduler."""

    number: int
    outcomes: Outcomes | None = None
    layer_load: tuple[list[int], list[int]] | None = None
    """Host blocks, and the device blocks that each layer must have from them before it runs in this step."""


@dataclass
class Launched:
    """From a rank: this step's kernels are on the compute stream, so any later copy will wait for them."""

    step: int
    load_seconds: float = 0.0
    """How long the step's layer load took, or 0 if that is not known."""

    def aggregate(self, other: "Launched") -> "Launched":
        return Launched(min(self.step, other.step), max(self.load_seconds, other.load_seconds))
