"""The class that vLLM loads, which implements its KV connector interface.

vLLM creates one instance beside its scheduler, and one in each tensor-parallel rank. The first passes its calls to the
shared Scheduler, and the others to a Rank. As in vLLM, "worker" here means the process of one such rank.
"""

from collections.abc import Iterable
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvatlas._offload import tensors
from kvatlas._offload.messages import Launched, Step
from kvatlas._offload.placement import Placement
from kvatlas._offload.rank import Rank
from kvatlas._offload.scheduler import Scheduler
from kvatlas._offload.settings import read_settings
from kvatlas._offload.tiers import Tiers
from kvatlas.vllm import _identity as identity
from kvatlas.vllm._contract import NEWEST_TESTED_RELEASE, release_of
from kvatlas.vllm._events import EventRelay
from kvatlas.vllm._metrics import StatisticsReader, TierMetrics, TierStatistics
from kvatlas.vllm._request import VllmRequest
from kvatlas.vllm._support import check_engine, check_pages

logger = init_logger("vllm.kvatlas")
KVConnectorMetadata.register(Step)
KVConnectorWorkerMetadata.register(Launched)


class KvatlasConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config, transfer, parallel = vllm_config, self._kv_transfer_config, vllm_config.parallel_config
        settings = read_settings(transfer.kv_connector_extra_config)
        self._groups = check_engine(vllm_config, kv_cache_config, settings)
        self._placement = Placement(
            settings, str(transfer.engine_id), parallel.world_size, parallel.data_parallel_index
        )
        self._rank: Rank | None = None
        self._tiers: Tiers | None = None
        if role == KVConnectorRole.SCHEDULER:
            self._start_tiers()

    def _start_tiers(self) -> None:
        if release_of(vllm.__version__) > NEWEST_TESTED_RELEASE:
            logger.warning("kvatlas has not been tested with vLLM %s, but its start-up checks pass", vllm.__version__)
        if self._kv_transfer_config.kv_load_failure_policy != "recompute":
            logger.info("kvatlas sets kv_load_failure_policy to recompute, so that a lost block is only a miss")
            self._kv_transfer_config.kv_load_failure_policy = "recompute"
        events = self._config.kv_events_config
        self._own_stream = bool(events and events.enable_kv_cache_events)
        self._tiers = Tiers(
            self._placement,
            self._groups,
            model=self._config.model_config.served_model_name,
            log=logger,
            keep_events=self._own_stream,
            fails_whole_requests=len(self._kv_cache_config.kv_cache_groups) > 1,
        )
        self._statistics = StatisticsReader(self._tiers)

    def shutdown(self) -> None:
        tiers, self._tiers, self._rank = self._tiers, None, None
        if tiers is not None:
            tiers.close()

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

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        assert self._tiers is not None
        config, cache = self._config, self._kv_cache_config
        self._cache_manager = kv_cache_manager
        self._events = EventRelay(self._tiers, kv_cache_manager, self._own_stream)
        # A draft model's layers run outside the forward pass, and data-parallel ranks may wait for each other's steps.
        alone = config.speculative_config is None and config.parallel_config.data_parallel_size == 1
        self._scheduler = scheduler = Scheduler(
            self._tiers,
            cache.num_blocks,
            loads_by_layer=alone and len(cache.kv_cache_groups) == 1,
            zeroes_new_blocks=cache.needs_kv_cache_zeroing,
            listener=self._events.tier_events.describe if self._events.tier_events else None,
        )

        # Some blocks appear in no block table, such as those for Mamba checkpoints. Only the pool sees them all.
        allocate = kv_cache_manager.block_pool.get_new_blocks

        def allocate_and_tell(num_blocks: int, *arguments: Any, **options: Any) -> Any:
            blocks = allocate(num_blocks, *arguments, **options)
            scheduler.handed_out([block.block_id for block in blocks])
            return blocks

        kv_cache_manager.block_pool.get_new_blocks = allocate_and_tell

    def on_new_request(self, request: Any) -> None:
        if request.request_id not in self._scheduler:
            by_priority = self._config.scheduler_config.policy == "priority"
            self._scheduler.add(request.request_id, VllmRequest(request, self._cache_manager, by_priority))

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        self.on_new_request(request)
        self._events.note_lookup(request, num_computed_tokens)
        return self._scheduler.lookup(request.request_id, num_computed_tokens) or (None, False)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        disk = min(self._scheduler.disk_tokens(request.request_id), num_external_tokens)
        sources = {CacheHitSource.HOST: num_external_tokens - disk, CacheHitSource.DISK: disk}
        return {source: tokens for source, tokens in sources.items() if tokens}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.on_new_request(request)
        self._scheduler.admit(request.request_id, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        self._events.read_device_events()
        return self._scheduler.build_step(
            scheduler_output.num_scheduled_tokens, scheduler_output.preempted_req_ids or ()
        )

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.step_returned(connector_output.kv_connector_worker_meta, connector_output.invalid_block_ids)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finish(request.request_id)
        return False, None

    request_finished_all_groups = request_finished

    def take_events(self) -> Iterable[Any]:
        return self._events.take()

    def has_pending_push_work(self) -> bool:
        return self._events.more_to_come() or self._scheduler.needs_steps

    def reset_cache(self) -> bool:
        self._events.read_device_events()
        try:
            self._scheduler.reset()
        except RuntimeError as error:
            logger.error("kvatlas: %s", error)
            return False
        return True

    def get_kv_connector_stats(self) -> TierStatistics | None:
        return self._statistics.changes(self._scheduler.is_idle) if self._tiers is not None else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TierStatistics:
        return TierStatistics(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> TierMetrics:
        return TierMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The worker side. It never asks vLLM to split its CUDA graphs, and uses the per-layer hook where it runs.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, cache, settings = self._config, self._kv_cache_config, self._placement.settings
        described = [cache.kv_cache_groups[group.index] for group in self._groups.all]
        groups = [{name: kv_caches[name] for name in group.layer_names} for group in described]
        memory, positions = tensors.borrow(groups, cache.num_blocks)
        for group, layers in zip(described, groups, strict=True):
            check_pages(group, layers, cache.num_blocks)
        tensors.prove_round_trip(memory, groups, settings.transfer_timeout_s)
        self._device = next(iter(groups[0].values())).device
        self._rank = Rank(
            self._placement,
            config.parallel_config.rank % self._placement.ranks,
            memory,
            positions,
            model=config.model_config.model,
            revision=identity.weights_revision(config, settings),
            kv_format=identity.kv_format(config, cache, self._groups, vllm.__version__),
        )
        self._follow_stream(self._rank)

    def _follow_stream(self, rank: Rank) -> None:
        if (stream := tensors.current_stream(self._device)) is not None:
            rank.worker.set_compute_stream(stream)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._rank is not None:
            self._follow_stream(self._rank)
            self._rank.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._rank is not None:
            one_graph = forward_context.attn_metadata is None or forward_context.cudagraph_runtime_mode.name == "FULL"
            self._rank.before_forward(announces_layers=not one_graph)

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._rank is not None:
            self._rank.before_layer(layer_name)

    def finish_forward(self) -> None:
        if self._rank is not None:
            self._rank.after_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loaded, failed = self._rank.take_loaded_requests() if self._rank is not None else (set(), set())
        return KVConnectorTransferResults(finished_recving=loaded, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._rank.take_failed_blocks() if self._rank is not None else set()

    def build_connector_worker_meta(self) -> Launched | None:
        return self._rank.launched() if self._rank is not None else None

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass


# MultiConnector looks up each child connector by name to rebuild its statistics, so the name must be registered.
KVConnectorFactory.register_connector("KvatlasConnector", __name__, "KvatlasConnector")
