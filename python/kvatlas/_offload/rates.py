"""Measures how quickly the engine computes a prompt, and how quickly each tier loads one."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvatlas._core import Offloader, Tier
from kvatlas._offload.files import read_json, write_json

MIN_PREFILL_TOKENS = 256  # The time of a smaller step is mostly that of reading the weights.
SAMPLES_PER_RANGE = 16
TYPICAL_POSITION = 4096
MEMORY_BLOCKS = 512  # A tier's rate is an average over about this many blocks.
STALE_SECONDS = 10.0
PROBE_BLOCKS, MIN_PROBE_BLOCKS = 32, 8
FILE_VERSION = 1


class Sample(NamedTuple):
    position: float
    """How far into their prompts the tokens were, on average."""
    seconds_per_token: float
    tokens: int


class PrefillCurve:
    """The time to compute a token, which grows with its position because it attends to all tokens before it."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[Sample]] = {}
        self.points: list[Sample] = []
        """One typical sample for each power of two of the position, in order."""

    def add(self, sample: Sample) -> None:
        key = int(sample.position).bit_length()
        self._samples.setdefault(key, deque(maxlen=SAMPLES_PER_RANGE)).append(sample)
        self.points = [self._typical(self._samples[key]) for key in sorted(self._samples)]

    def seconds_per_token(self, position: float) -> float | None:
        points = self.points
        if not points:
            return None
        below = next((point for point in reversed(points) if point.position <= position), points[0])
        above = next((point for point in points if point.position > position), points[-1])
        share = 0 if above is below else (position - below.position) / (above.position - below.position)
        return below.seconds_per_token + share * (above.seconds_per_token - below.seconds_per_token)

    @staticmethod
    def _typical(samples: deque[Sample]) -> Sample:
        """The median by tokens, which ignores a step that stopped to compile a kernel."""
        half = sum(sample.tokens for sample in samples) / 2
        for sample in sorted(samples, key=lambda sample: sample.seconds_per_token):
            half -= sample.tokens
            if half <= 0:
                break
        return sample


@dataclass
class LoadMeter:
    """One tier's recent reads, of which older ones count for less."""

    blocks: float = 0.0
    seconds: float = 0.0
    measured_at: float = -math.inf
    totals: tuple[int, float] = (0, 0.0)
    """The block manager's totals when they were last read."""

    def add(self, blocks: int, seconds: float, now: float) -> None:
        weight = math.exp(-blocks / MEMORY_BLOCKS)
        if now - self.measured_at > STALE_SECONDS:
            weight = min(weight, blocks / self.blocks / 4 if self.blocks else 0)
        self.blocks, self.seconds = self.blocks * weight + blocks, self.seconds * weight + seconds
        self.measured_at = now


class Rates:
    """It is thread-safe. Only restore() and save() touch a file."""

    def __init__(self, offloader: Offloader, block_size: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._offloader, self._block_size = offloader, block_size
        self._lock = threading.Lock()
        self._prefill = PrefillCurve()
        self._meters = {Tier.HOST: LoadMeter(), Tier.DISK: LoadMeter()}

    def note_prefill(self, tokens: int, position: float, seconds: float) -> None:
        if seconds > 0:
            self._prefill.add(Sample(position, seconds / tokens, tokens))

    def note_load(self, tier: Tier, blocks: int, seconds: float) -> None:
        """Counts a load that the block manager did not time itself."""
        if blocks >= MIN_PROBE_BLOCKS and seconds > 0:
            with self._lock:
                self._meters[tier].add(blocks, seconds, self.clock())

    def compute_seconds(self, start: int, end: int) -> float | None:
        """The time to compute these tokens of a prompt, or None until a prefill has been timed."""
        each = self._prefill.seconds_per_token((start + end) / 2)
        return None if each is None else each * (end - start)

    def load_seconds(self, tier: Tier, blocks: int) -> float:
        """The time to load this many blocks, after those that are on their way. It is 0 until the tier is timed."""
        if blocks == 0:
            return 0.0
        each, pending = self._read(tier)
        return each * (blocks + pending)

    def tokens_per_second(self) -> dict[str, float]:
        """The rates of "prefill", "host" and "disk", with 0 for one that is not known."""
        prefill = self._prefill.seconds_per_token(TYPICAL_POSITION)
        rates = {"prefill": 1 / prefill if prefill else 0.0}
        for tier in self._meters:
            each, _ = self._read(tier)
            rates[tier.name.lower()] = self._block_size / each if each else 0.0
        return rates

    def note_passed_over(self, tier: Tier) -> None:
        """A tier that is too slow to be used is never timed by a load, so it needs another chance now and then."""
        with self._lock:
            meter = self._meters[tier]
            if self.clock() - meter.measured_at <= STALE_SECONDS:
                return
            if tier == Tier.HOST:
                meter.blocks = meter.seconds = 0.0
                return
        self._probe_disk()

    def measure_new_disk(self) -> None:
        """Times the disk as soon as it has a few blocks, so that even its first hit is not taken on trust."""
        if self._read(Tier.DISK)[0] == 0:
            self._probe_disk()

    def restore(self, path: Path) -> None:
        """Starts from an earlier run's prefill times, which the first new ones outweigh. A bad file is ignored."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            saved = read_json(path)
            points = [(float(position), float(each)) for position, each in saved["prefill"]]
            if saved["version"] == FILE_VERSION and all(0 <= at < 2**32 and 0 < each < 60 for at, each in points):
                for position, each in points[:32]:
                    self._prefill.add(Sample(position, each, 1))

    def save(self, path: Path) -> None:
        if points := [[point.position, point.seconds_per_token] for point in self._prefill.points]:
            with contextlib.suppress(OSError):
                write_json(path, {"version": FILE_VERSION, "prefill": points})

    def _probe_disk(self) -> None:
        _, _, pending = self._offloader.read_stats(Tier.DISK)
        if pending == 0 and self._offloader.stats(Tier.DISK).cached >= MIN_PROBE_BLOCKS:
            self._offloader.measure_disk(PROBE_BLOCKS)

    def _read(self, tier: Tier) -> tuple[float, int]:
        """The seconds for one block, and the blocks that are being read."""
        with self._lock:
            meter = self._meters[tier]
            blocks, seconds, pending = self._offloader.read_stats(tier)
            if blocks > meter.totals[0]:
                meter.add(blocks - meter.totals[0], seconds - meter.totals[1], self.clock())
                meter.totals = blocks, seconds
            return meter.seconds / meter.blocks if meter.blocks else 0.0, pending


class StepTimer:
    """Times the steps that are mostly prefill.

    An engine may schedule a step while the last one runs, and then sees one of them end late and the other early. So
    steps that overlap are timed together.
    """

    MAX_STEPS_TOGETHER = 8

    def __init__(self, rates: Rates) -> None:
        self._rates = rates
        self._steps: deque[tuple[int, float, int, float]] = deque()
        self._last_return = -math.inf
        self._run: list[tuple[int, float, float]] = []

    def scheduled(self, step: int, chunks: list[tuple[int, int]], total_tokens: int) -> None:
        """`chunks` has the first position and the length of each piece of a prompt in the step."""
        tokens = sum(length for _, length in chunks)
        if tokens >= max(MIN_PREFILL_TOKENS, 0.8 * total_tokens):
            positions = sum((start + length / 2) * length for start, length in chunks)
            self._steps.append((step, self._rates.clock(), tokens, positions))

    def returned(self, step: int) -> None:
        now = self._rates.clock()
        while self._steps and self._steps[0][0] <= step:
            _, scheduled_at, tokens, positions = self._steps.popleft()
            self._run.append((tokens, positions, now - max(scheduled_at, self._last_return)))
            self._last_return = now
        self._last_return = now
        goes_on = self._steps and self._steps[0][0] == step + 1 and len(self._run) < self.MAX_STEPS_TOGETHER
        if self._run and not goes_on:
            total, positions, seconds = map(sum, zip(*self._run, strict=True))
            self._rates.note_prefill(int(total), positions / total, seconds)
            self._run.clear()
