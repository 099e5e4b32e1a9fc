"""The class that vLLM loads, which implements its KV connector interface.

vLLM creates one instance beside its scheduler, and one in each tensor-parallel rank. The first passes its calls to a
SchedulerSide, and the others to a WorkerSide. As in vLLM, "worker" here means the process of one such rank.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA
from vllm.logger import init_logger
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvatlas._core import Leader, Offloader, Tier, TierOptions
from kvatlas.vllm import _identity as identity
from kvatlas.vllm._adapters import AdapterKeys
from kvatlas.vllm._events import EventRelay
from kvatlas.vllm._messages import Launched, Step
from kvatlas.vllm._metrics import StatisticsReader, TierMetrics, TierStatistics
from kvatlas.vllm._scheduler import SchedulerSide
from kvatlas.vllm._settings import read_settings
from kvatlas.vllm._support import check_engine
from kvatlas.vllm._tier_events import TierEvents
from kvatlas.vllm._worker import WorkerSide

logger = init_logger("vllm.kvatlas")


class KvatlasConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = read_settings(self._kv_transfer_config.kv_connector_extra_config)
        check_engine(vllm_config, kv_cache_config, self._settings)
        self._worker: WorkerSide | None = None
        self._step = Step(0)
        self._statistics: StatisticsReader | None = None
        if role == KVConnectorRole.SCHEDULER:
            self._start_scheduler_side(vllm_config)

    def _start_scheduler_side(self, config: Any) -> None:
        settings = self._settings
        if self._kv_transfer_config.kv_load_failure_policy != "recompute":
            logger.info("kvatlas sets kv_load_failure_policy to recompute, so that a lost block is only a miss")
            self._kv_transfer_config.kv_load_failure_policy = "recompute"
        if not settings.leader_address:
            folder = identity.socket_folder(config)
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to another user; remove it, or set leader_address")
        leader = Leader(
            identity.leader_address(config, settings),
            ranks=config.parallel_config.world_size,
            group=identity.group_name(config),
            start_timeout=settings.start_timeout_s,
            timeout=settings.transfer_timeout_s,
        )
        block_size = self._kv_cache_config.kv_cache_groups[0].block_size
        own_stream = bool(config.kv_events_config and config.kv_events_config.enable_kv_cache_events)
        self._offloader = Offloader(
            leader,
            block_size,
            disk_filter=settings.disk_filter,
            keep_events=own_stream,
            nats=settings.nats,
            namespace=settings.namespace,
            model=settings.model or config.model_config.served_model_name,
            worker=settings.worker,
            routing_group=settings.routing_group,
            dp_rank=config.parallel_config.data_parallel_index,
            url=settings.url,
        )
        host, disk = self._offloader.stats(Tier.HOST), self._offloader.stats(Tier.DISK)
        logger.info("kvatlas: %d host blocks, %d disk blocks, %d restored", host.capacity, disk.capacity, disk.cached)
        record = Path(identity.disk_dir(config, settings), "adapters.json") if settings.has_disk else None
        adapters = AdapterKeys(record, cache_is_empty=disk.cached == 0)
        self._events = EventRelay(self._offloader, TierEvents(block_size) if own_stream else None)
        self._statistics = StatisticsReader(self._offloader)
        self._scheduler = SchedulerSide(config, self._kv_cache_config, self._offloader, adapters, self._events)

    def shutdown(self) -> None:
        self._worker = None
        if self._statistics is not None:
            self._statistics = None
            self._offloader.close()
            shutil.rmtree(identity.socket_folder(self._vllm_config), ignore_errors=True)

    # The capabilities that the connector declares to vLLM.

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return False

    # The scheduler side.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._events.follow(gpu_block_pool)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.track(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, tokens > 0

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        disk = min(self._scheduler.disk_tokens(request), num_external_tokens)
        sources = {CacheHitSource.HOST: num_external_tokens - disk, CacheHitSource.DISK: disk}
        return {source: tokens for source, tokens in sources.items() if tokens}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        self._events.read_device_events()
        return self._scheduler.build_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.step_returned(connector_output.kv_connector_worker_meta, connector_output.invalid_block_ids)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    request_finished_all_groups = request_finished

    def take_events(self) -> Iterable[Any]:
        return self._events.take()

    def has_pending_push_work(self) -> bool:
        return self._events.more_to_come() or self._scheduler.has_loads()

    def reset_cache(self) -> bool:
        self._events.read_device_events()
        try:
            self._scheduler.reset()
        except RuntimeError as error:
            logger.error("kvatlas: %s", error)
            return False
        return True

    def get_kv_connector_stats(self) -> TierStatistics | None:
        return self._statistics.changes() if self._statistics is not None else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TierStatistics:
        return TierStatistics(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> TierMetrics:
        return TierMetrics(*arguments)

    # The worker side. Copies run alongside the steps, so the per-layer hooks are empty and CUDA graphs are not split.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, cache, settings = self._vllm_config, self._kv_cache_config, self._settings
        ranks = config.parallel_config.world_size
        tiers = TierOptions(
            host_gb=settings.host_cache_gb,
            host_blocks=settings.host_cache_blocks,
            disk_gb=settings.disk_cache_gb,
            disk_blocks=settings.disk_cache_blocks,
            disk_dir=identity.disk_dir(config, settings),
            direct_io=settings.direct_io,
            model=config.model_config.model,
            revision=identity.weights_revision(config, settings),
            format=identity.kv_format(config, cache, vllm.__version__),
        )
        self._worker = WorkerSide(
            [kv_caches[name] for name in cache.kv_cache_groups[0].layer_names],
            cache.num_blocks,
            tiers,
            rank=config.parallel_config.rank % ranks,
            ranks=ranks,
            leader=identity.leader_address(config, settings),
            group=identity.group_name(config),
        )

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._step.number = connector_metadata.number
        self._step.loaded_requests |= connector_metadata.loaded_requests
        self._step.failed_blocks |= connector_metadata.failed_blocks
        if self._worker is not None:
            self._worker.follow_current_stream()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        loaded, self._step.loaded_requests = self._step.loaded_requests, set()
        return None, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._step.failed_blocks = self._step.failed_blocks, set()
        return failed

    def build_connector_worker_meta(self) -> Launched:
        return Launched(self._step.number)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass


# MultiConnector looks up each child connector by name to rebuild its statistics, so the name must be registered.
KVConnectorFactory.register_connector("KvatlasConnector", __name__, "KvatlasConnector")
