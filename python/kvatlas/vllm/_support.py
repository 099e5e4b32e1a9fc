"""Reads a model's cache groups from vLLM's configuration, and refuses what the connector cannot serve."""

from typing import Any

from kvatlas._offload.groups import CacheGroup, CacheGroups
from kvatlas._offload.settings import Settings


def check_engine(config: Any, kv_cache_config: Any, settings: Settings) -> CacheGroups:
    """Returns the groups that the tiers hold. Raises ValueError with the reason if the engine cannot be served."""
    try:
        _check_deployment(config, settings)
        return _read_groups(config, kv_cache_config)
    except ValueError as error:
        raise ValueError(f"the kvatlas connector cannot serve this engine: {error}") from None


def _read_groups(config: Any, kv_cache_config: Any) -> CacheGroups:
    if config.model_config.runner_type != "generate":
        raise ValueError("it is not a generative model")
    if not config.cache_config.enable_prefix_caching:
        raise ValueError("prefix caching is off; pass --enable-prefix-caching, if the model allows it")
    # vLLM rebuilds the other groups after any hit, whether that came from its own cache or from a connector.
    cached = [(index, group) for index, group in enumerate(kv_cache_config.kv_cache_groups) if group.prefix_cacheable]
    if tuple(index for index, _ in cached) != tuple(kv_cache_config.prefix_cacheable_group_ids):
        raise ValueError("it keeps one of its cache groups from connectors")
    groups = CacheGroups(_read_group(index, group) for index, group in cached)
    if (step := kv_cache_config.cache_hit_alignment_tokens) and step < groups.unit:
        raise ValueError(f"it matches prefixes in steps of {step} tokens, not in whole blocks of {groups.unit}")
    return groups


def _read_group(index: int, group: Any) -> CacheGroup:
    """Goes by the exact class, because its subclasses have other rules for what a hit needs."""
    manager = group.manager_cls.__name__
    if group.host_resident:
        raise ValueError(f"its cache group {index} is kept in host memory")
    if manager == "FullAttentionManager":
        return CacheGroup(index, "full", group.block_size)
    if manager == "SlidingWindowManager":
        return CacheGroup(index, "window", group.block_size, group.sliding_window_reach + 1)
    if manager == "ChunkedLocalAttentionManager":
        return CacheGroup(index, "chunk", group.block_size, group.manager_config.params.attention_chunk_size)
    if manager == "MambaManager":
        return CacheGroup(index, "state", group.block_size)
    raise ValueError(
        f"its cache group {index} is kept by {manager}, and only full, sliding-window and chunked attention and "
        "recurrent states are served"
    )


def _check_deployment(config: Any, settings: Settings) -> None:
    parallel = config.parallel_config
    if config.kv_transfer_config.kv_role != "kv_both":
        raise ValueError("the connector both stores and loads, so its kv_role must be kv_both")
    if parallel.world_size != parallel.tensor_parallel_size or parallel.decode_context_parallel_size > 1:
        raise ValueError("it uses pipeline or context parallelism, and only tensor and data parallelism are served")
    if parallel.distributed_executor_backend == "external_launcher":
        raise ValueError("with external_launcher every rank has a scheduler of its own")
    if parallel.nnodes_within_dp > 1 and not settings.leader_address.startswith("tcp://"):
        raise ValueError(
            "its ranks are on several hosts, so set leader_address to tcp://HOST:PORT on the scheduler's host"
        )


def check_pages(group: Any, layers: dict[str, Any], blocks: int) -> None:
    """Raises ValueError unless each layer's tensor has `blocks` pages of the size that vLLM's own description gives."""
    for name, spec in group.kv_cache_specs.items():
        page_bytes = spec.num_heads * spec.num_states * spec.state_content_size_bytes
        if layers[name].nbytes != blocks * page_bytes:
            raise ValueError(
                f"unknown KV layout: layer {name} has {layers[name].nbytes} bytes, not {blocks} blocks of {page_bytes}"
            )
