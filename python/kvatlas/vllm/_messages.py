"""The messages that vLLM carries between the scheduler side and the worker side, once per step."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    """From the scheduler side: the step's number, and the results of the loads that have ended."""

    number: int
    loaded_requests: set[str] = field(default_factory=set)
    """Requests whose load has ended everywhere. vLLM expects this from the worker side, which echoes it back."""
    failed_blocks: set[int] = field(default_factory=set)


@dataclass
class Launched(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """From the worker side: this step's kernels are on the compute stream, so any later copy will wait for them."""

    step: int

    def aggregate(self, other: "Launched") -> "Launched":
        return Launched(min(self.step, other.step))
