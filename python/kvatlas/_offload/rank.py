"""The half of a connector that runs in each tensor-parallel rank, on the thread that runs the model.

Its kvatlas.Worker makes the copies that the scheduler orders, on threads of its own. The one copy that belongs to a
step is a layer load: the request runs at once, and each layer waits only for its own part of the hit.
"""

import time
from collections.abc import Mapping

from kvatlas._core import LayerLoad, TierOptions
from kvatlas._manager import Worker
from kvatlas._memory import KvCache
from kvatlas._offload.messages import Launched, Outcomes, Step
from kvatlas._offload.placement import Placement

STAGES = 8


def stage_sizes(layers: int) -> list[int]:
    """Splits the layers into a few copies. The last ones are short, since what follows them overlaps with nothing."""
    sizes: list[int] = []
    while (left := layers - sum(sizes)) > 0:
        sizes.append(min(-(-layers // STAGES), -(-left // 2)))
    return sizes


class Rank:
    def __init__(
        self,
        placement: Placement,
        rank: int,
        cache: KvCache,
        layers: Mapping[str, int],
        *,
        model: str,
        revision: str,
        kv_format: str,
    ) -> None:
        """`layers` gives each layer's position in `cache`. The last three say what the bytes on disk mean."""
        settings = placement.settings
        tiers = TierOptions(
            host_gb=settings.host_cache_gb,
            host_blocks=settings.host_cache_blocks,
            disk_gb=settings.disk_cache_gb,
            disk_blocks=settings.disk_cache_blocks,
            disk_dir=placement.disk_dir,
            direct_io=settings.direct_io,
            model=model,
            revision=revision,
            format=kv_format,
            peer_listen=placement.peer_listen,
            peer_tls=settings.peer_tls,
            nixl_library=settings.nixl_library,
        )
        self.worker = Worker(
            cache, tiers, rank=rank, ranks=placement.ranks, leader=placement.leader_address, group=placement.engine_id
        )
        self._timeout = settings.transfer_timeout_s
        self._stages = stage_sizes(max(layers.values(), default=-1) + 1)
        stage_at = [stage for stage, size in enumerate(self._stages) for _ in range(size)]
        self._stage_of = {name: stage_at[position] for name, position in layers.items()}
        # A layer can wait for its own blocks only if the engine announces it, which not all models' code does.
        self._never_announced = set(layers)
        self._layers_wait = True

        self._step = Step(0)
        self._outcomes = Outcomes()
        self._load: LayerLoad | None = None
        self._started_at = self._load_seconds = 0.0
        self._arrived_stages = 0
        self._unannounced: set[str] = set()

    def begin_step(self, step: Step) -> None:
        self._step, self._load_seconds = step, 0.0
        if step.outcomes is not None:
            self._outcomes.loaded_requests |= step.outcomes.loaded_requests
            self._outcomes.failed_requests |= step.outcomes.failed_requests
            self._outcomes.failed_blocks |= step.outcomes.failed_blocks

    def before_forward(self, announces_layers: bool) -> None:
        """Starts the step's layer load. A forward pass that is replayed as one CUDA graph announces no layers."""
        if self._step.layer_load is None or self._load is not None:
            return
        self._started_at, self._arrived_stages = time.monotonic(), 0
        self._load = LayerLoad(self.worker, *self._step.layer_load, self._stages)
        if announces_layers and self._layers_wait and not self._never_announced:
            self._unannounced = set(self._stage_of)
        else:
            self._wait_for(len(self._stages))

    def before_layer(self, name: str) -> None:
        """Raises RuntimeError if the layer's blocks do not arrive, which takes a fault of the GPU."""
        self._never_announced.discard(name)
        if name in self._unannounced:
            self._unannounced.remove(name)
            self._wait_for(self._stage_of[name] + 1)

    def after_forward(self) -> None:
        if self._step.layer_load is None:
            return
        if self._load is None or self._unannounced:
            # Some layer ran without waiting, and may have read its blocks too early. The engine computes them instead.
            self._outcomes.failed_blocks.update(self._step.layer_load[1])
            self._layers_wait = False
            self._wait_for(len(self._stages))
        self._step, self._load, self._unannounced = Step(self._step.number), None, set()

    def take_loaded_requests(self) -> tuple[set[str], set[str]]:
        """The requests whose background loads have ended, and those of them that failed."""
        outcomes = self._outcomes
        self._outcomes = Outcomes(failed_blocks=outcomes.failed_blocks)
        return outcomes.loaded_requests, outcomes.failed_requests

    def take_failed_blocks(self) -> set[int]:
        failed, self._outcomes.failed_blocks = self._outcomes.failed_blocks, set()
        return failed

    def launched(self) -> Launched:
        return Launched(self._step.number, self._load_seconds)

    def _wait_for(self, stages: int) -> None:
        if self._load is None or stages <= self._arrived_stages:
            return
        # If the copy has already ended, the model was the slower of the two, and the time says nothing of the copy.
        is_timed = stages == len(self._stages) and not self._load.ready
        for stage in range(self._arrived_stages, stages):
            self._load.wait(stage, self._timeout)
        self._arrived_stages = stages
        if is_timed:
            self._load_seconds = time.monotonic() - self._started_at
