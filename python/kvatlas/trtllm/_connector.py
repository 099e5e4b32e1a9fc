"""The two classes that TensorRT-LLM loads. Rank 0 has one of each, and every other tensor-parallel rank has a worker.

TensorRT-LLM cannot be told to ask again later, and cannot always survive a load that fails. So only blocks that have
reached the host tier are offered, and they are copied to the GPU before their step's forward pass.
"""

import dataclasses
import logging
import uuid
import weakref
from typing import Any

import tensorrt_llm
import torch
from tensorrt_llm._torch.pyexecutor.connectors.kv_cache_connector import (
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
    RequestData,
)
from tensorrt_llm._utils import mpi_barrier, mpi_broadcast, mpi_rank

from kvatlas._memory import KvCache
from kvatlas._offload import tensors
from kvatlas._offload.groups import CacheGroup, CacheGroups
from kvatlas._offload.messages import Launched, Step
from kvatlas._offload.placement import Placement
from kvatlas._offload.rank import Rank
from kvatlas._offload.scheduler import Offer, Scheduler
from kvatlas._offload.settings import read_settings
from kvatlas._offload.tiers import Tiers
from kvatlas.trtllm import _support as support
from kvatlas.trtllm._request import TrtllmRequest, is_plain_text

logger = logging.getLogger("kvatlas")
# The engine builds both classes from the same arguments, by which rank 0's worker finds its scheduler.
schedulers: "weakref.WeakValueDictionary[int, KvatlasScheduler]" = weakref.WeakValueDictionary()


def salt_field() -> str:
    """Some releases give a connector the salt, and earlier ones a number that stands for it."""
    fields = {field.name for field in dataclasses.fields(RequestData)}
    for name in ("cache_salt", "cache_salt_id"):
        if name in fields:
            return name
    raise ValueError("this TensorRT-LLM hides cache salts from connectors, so kvatlas could not keep tenants apart")


class KvatlasScheduler(KvCacheConnectorScheduler):  # type: ignore[misc]
    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self._arguments, self._salt_field = llm_args, salt_field()
        self._requests: dict[int, TrtllmRequest] = {}
        self._unlaunched: list[TrtllmRequest] = []
        schedulers[id(llm_args)] = self

    def _start(self, placement: Placement, device_blocks: int) -> None:
        self._block_size: int = self._arguments.kv_cache_config.tokens_per_block
        groups = CacheGroups([CacheGroup(0, "full", self._block_size)])
        self._tiers = Tiers(placement, groups, model=str(self._arguments.model), log=logger)
        self._scheduler = Scheduler(self._tiers, device_blocks, offers_only_host=True)
        if self._tiers.offloader.publishes:
            self._tiers.offloader.watch_engine("trtllm")

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        self.request_reset(request)
        if not is_plain_text(request):
            return 0, False
        view = TrtllmRequest(list(request.get_tokens(0)), getattr(request, self._salt_field))
        self._requests[request.request_id] = view
        self._scheduler.add(str(request.request_id), view)
        # The engine may have reused a part of a block. That block is the request's own, so it is loaded whole.
        view.first_block, reused_part = divmod(num_computed_tokens, self._block_size)
        offer = self._scheduler.lookup(str(request.request_id), num_computed_tokens - reused_part) or Offer()
        view.offered_tokens = offer.tokens
        return max(offer.tokens - reused_part, 0), False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        if (view := self._requests.get(request.request_id)) is not None and not view.table:
            view.admitted = request

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        self._drop_unlaunched()
        scheduled = {}
        for data in (*scheduler_output.new_requests, *scheduler_output.cached_requests):
            if (view := self._requests.get(data.request_id)) is not None and self._advance(view, data):
                scheduled[str(data.request_id)] = min(
                    data.num_scheduled_tokens, len(view.table) * self._block_size - view.position
                )
                self._unlaunched.append(view)
        return self._scheduler.build_step(scheduled)

    def _advance(self, view: TrtllmRequest, data: Any) -> bool:
        """Brings a request up to this step. Returns whether its blocks may be stored."""
        admitted, view.admitted = view.admitted, None
        view.table += data.new_block_ids
        if min(data.new_block_ids, default=0) < 0:
            raise RuntimeError("kvatlas cannot serve a model with a sliding window: a block has no page")
        if admitted is None:
            view.all_tokens += data.new_tokens
            view.position = data.computed_position
            return True
        # In a request's first step, `computed_position` leaves out what the engine has taken of the offer.
        view.position = admitted.context_current_position
        taken = view.position - view.first_block * self._block_size if view.position > data.computed_position else 0
        self._scheduler.admit(str(data.request_id), min(taken, view.offered_tokens))
        if not is_plain_text(admitted):
            self.request_reset(admitted)
        return data.request_id in self._requests

    def _drop_unlaunched(self) -> None:
        """The last step's forward pass failed or never ran, so its blocks hold nothing worth storing."""
        self._scheduler.step_returned(None, {block for view in self._unlaunched for block in view.table})
        self._unlaunched = []

    def _launched(self, launched: Launched) -> None:
        self._unlaunched = []
        self._scheduler.step_returned(launched, set())

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        self.request_reset(request)
        return False

    def request_reset(self, request: Any) -> None:
        """The engine does not report every use of a free block, so the copies from these must end before they go."""
        if (view := self._requests.pop(request.request_id, None)) is not None:
            self._scheduler.give_back([block for block in view.table if block >= 0])
            self._scheduler.finish(str(request.request_id))


class KvatlasWorker(KvCacheConnectorWorker):  # type: ignore[misc]
    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self._arguments, self._settings = llm_args, read_settings({})
        support.check_engine(llm_args, self._settings)
        self._rank: Rank | None = None
        self._scheduler: KvatlasScheduler | None = None

    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        arguments, settings, blocks = self._arguments, self._settings, kv_cache_tensor.shape[0]
        support.check_engine(arguments, settings)  # the engine has added the model's own windows by now
        if kv_cache_tensor.dim() != 4:
            raise ValueError(
                f"unknown KV layout: {tuple(kv_cache_tensor.shape)} is not [blocks, layers, K and V, page]"
            )
        pool = kv_cache_tensor.view(torch.uint8)
        memory = KvCache.from_tensors([pool], blocks=blocks)
        tensors.prove_round_trip(memory, [{"all": pool}], settings.transfer_timeout_s)
        placement = Placement(settings, mpi_broadcast(uuid.uuid4().hex, root=0), arguments.tensor_parallel_size)
        self._device, self._has_siblings = pool.device, placement.ranks > 1
        self._rank = Rank(
            placement,
            mpi_rank(),
            memory,
            {"all": 0},
            model=str(arguments.model),
            revision=support.weights_revision(arguments, settings),
            kv_format=support.kv_format(arguments, kv_cache_tensor, tensorrt_llm.__version__),
        )
        if mpi_rank() == 0:
            self._scheduler = schedulers[id(arguments)]
            self._scheduler._start(placement, blocks)

    def bind_connector_meta(self, metadata: Step) -> None:
        super().bind_connector_meta(metadata)
        assert self._rank is not None
        self._rank.after_forward()
        self._rank.begin_step(metadata)

    def start_load_kv(self, stream: Any) -> None:
        assert self._rank is not None
        self._follow(stream)
        self._rank.before_forward(announces_layers=False)

    def wait_for_save(self, stream: Any) -> None:
        assert self._rank is not None
        self._follow(stream)
        self._rank.after_forward()
        if self._has_siblings:
            mpi_barrier()  # no block may be copied until every rank has launched the kernels that fill it
        if self._scheduler is not None:
            self._scheduler._launched(self._rank.launched())

    def _follow(self, stream: Any) -> None:
        if self._rank is not None and self._device.type == "cuda":
            self._rank.worker.set_compute_stream(stream.cuda_stream)

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        pass

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        pass

    def get_finished(
        self, finished_gen_req_ids: list[int], started_loading_req_ids: list[int]
    ) -> tuple[list[int], list[int]]:
        return [], []

    def shutdown(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is not None:
            scheduler._tiers.close()
        self._rank = None
