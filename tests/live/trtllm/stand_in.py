"""Importing this puts in place the few names of `tensorrt_llm` that a connector uses. Each rank is a thread."""

import dataclasses
import sys
import threading
from types import ModuleType

this_rank = threading.local()


@dataclasses.dataclass
class RequestData:
    request_id: int
    new_tokens: list
    new_block_ids: list
    computed_position: int
    num_scheduled_tokens: int
    cache_salt: str | None = None


class Half:
    def __init__(self, llm_args):
        self._llm_args = llm_args

    def bind_connector_meta(self, metadata):
        self._metadata = metadata


class World:
    def __init__(self, ranks):
        self.barrier, self.message = threading.Barrier(ranks, timeout=60), None


def mpi_broadcast(message, root):
    if this_rank.number == root:
        this_rank.world.message = message
    this_rank.world.barrier.wait()
    return this_rank.world.message


for name, content in {
    "tensorrt_llm": {"__version__": "0"},
    "tensorrt_llm._utils": {
        "mpi_rank": lambda: this_rank.number,
        "mpi_barrier": lambda: this_rank.world.barrier.wait(),
        "mpi_broadcast": mpi_broadcast,
    },
    "tensorrt_llm._torch.pyexecutor.connectors.kv_cache_connector": {
        "KvCacheConnectorScheduler": Half,
        "KvCacheConnectorWorker": Half,
        "RequestData": RequestData,
    },
}.items():
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(content)
