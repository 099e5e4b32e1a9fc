"""Reads from SGLang's configuration the settings, what the bytes mean and where its events go, or refuses it."""

import dataclasses
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sglang.srt.disaggregation.kv_events import KVEventsConfig, ZmqEventPublisher, select_kv_publisher_dp_rank
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.runtime_context import get_memory, get_model, get_observability, get_parallel

from kvatlas._offload.identity import local_weights
from kvatlas._offload.settings import Settings, read_settings

SGLANGS_OWN_KEYS = {"backend_name", "module_path", "class_name", "interface_v1", "file_storage_path"}


def refuse(reason: str) -> ValueError:
    return ValueError(f"the kvatlas back end cannot serve this engine: {reason}")


def rank_settings(config: Any) -> Settings:
    """Each tensor-parallel rank has tiers of its own, with an equal share of the space. The first one publishes."""
    settings = read_settings({key: value for key, value in config.extra_config.items() if key not in SGLANGS_OWN_KEYS})
    _check_engine(config, settings)
    return dataclasses.replace(
        settings,
        host_cache_gb=settings.host_cache_gb / config.tp_size,
        disk_cache_gb=settings.disk_cache_gb / config.tp_size,
        disk_dir=str(Path(settings.disk_dir, f"tp-{config.tp_rank}")),
        disk_filter=False,  # SGLang writes a page once, and has a write policy of its own
        nats=settings.nats if config.tp_rank == 0 else "",
        leader_address="",
    )


def _check_engine(config: Any, settings: Settings) -> None:
    memory = get_memory()
    *_, passes_prefix_keys = HybridCacheController.parse_storage_backend_extra_config(
        memory.hicache_storage_backend_extra_config
    )
    refusals = {
        'its extra config needs "interface_v1": 1 and "hicache_storage_pass_prefix_keys": true': not (
            config.extra_config.get("interface_v1") and passes_prefix_keys
        ),
        "write_back stores a page before the one that it follows; use --hicache-write-policy write_through": (
            memory.hicache_write_policy == "write_back"
        ),
        "it uses pipeline or context parallelism, and only tensor and data parallelism are served": (
            config.pp_size * config.attn_cp_size * config.dcp_size > 1
        ),
        "its tensor-parallel ranks share out its pages": config.storage_writer_override is not None,
        "its tensor-parallel ranks cannot fetch from peers together; unset peer_listen": (
            settings.peer_listen and config.tp_size > 1
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise refuse(reason)


def dp_rank() -> int:
    parallel = get_parallel()
    return int(select_kv_publisher_dp_rank(parallel.attn_dp_size, parallel.attn_dp_rank, parallel.dp_rank))


def weights_revision(settings: Settings) -> str:
    """The `revision` setting replaces the files' times, which change when they are copied."""
    model = get_model()
    weights = settings.revision or local_weights(model.model_path, model.revision)
    return repr((weights, model.json_model_override_args, model.load_format == "dummy"))


def kv_format(config: Any, pool: Any) -> str:
    model = get_model()
    types = (model.dtype, model.quantization, model.kv_cache_dtype, str(pool.dtype))
    shard = (config.tp_rank, config.tp_size)
    return repr(("sglang", version("sglang"), types, type(pool).__name__, pool.layout, pool.page_size, shard))


def event_sockets() -> tuple[str, bool, str]:
    """Where this rank's own events can be read: the endpoint, whether to listen there, and the replay endpoint."""
    events = KVEventsConfig.from_cli(get_observability().kv_events_config or "{}")
    if events.publisher != "zmq":
        raise refuse('routers are told of its GPU cache too, so it needs --kv-events-config with "publisher": "zmq"')
    endpoint, replay = (
        ZmqEventPublisher.offset_endpoint_port(each, dp_rank()) or ""
        for each in (events.endpoint, events.replay_endpoint)
    )
    engine_binds = events.bind
    if engine_binds is None:
        engine_binds = any(mark in endpoint for mark in ("*", "::", "0.0.0.0", "ipc://"))
    return _on_this_host(endpoint), not engine_binds, _on_this_host(replay)


def _on_this_host(endpoint: str) -> str:
    return endpoint.replace("//*:", "//127.0.0.1:").replace("//0.0.0.0:", "//127.0.0.1:")
