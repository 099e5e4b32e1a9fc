"""What the scheduler side and the worker side say to each other through vLLM, once a step."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    number: int
    loaded_requests: set[str] = field(default_factory=set)
    """Loads that have ended on all ranks. vLLM wants to hear that from the workers, so they repeat it."""
    failed_blocks: set[int] = field(default_factory=set)


@dataclass
class Launched(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """The kernels of this step are on the compute stream, so a copy ordered from now on waits for them."""

    step: int

    def aggregate(self, other: "Launched") -> "Launched":
        return Launched(min(self.step, other.step))
