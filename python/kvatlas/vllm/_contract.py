"""Checks at start-up that this vLLM has everything that the connector relies on, so that a later release need not be
refused for its number. Each rank also proves a block's round trip, which covers the layout of the KV tensors."""

import importlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

OLDEST_RELEASE, NEWEST_TESTED_RELEASE = (0, 35), (0, 36)

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
# For each module or class, the members that are used. A function is followed by its first parameters.
CONTRACT = {
    _BASE: "KVConnectorMetadata KVConnectorRole KVConnectorWorkerMetadata SupportsHMA",
    f"{_BASE}:KVConnectorBase_V1": "_kv_cache_config _kv_transfer_config",
    f"{_BASE}:KVConnectorTransferResults": "finished_recving failed_recving",
    "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory": "register_connector(name,module_path)",
    "vllm.distributed.kv_transfer.kv_connector.v1.metrics": "KVConnectorPromMetrics KVConnectorStats",
    "vllm.distributed.kv_events": "AllBlocksCleared MEDIUM_CPU MEDIUM_GPU MEDIUM_STORAGE",
    "vllm.distributed.kv_events:BlockStored": "block_hashes parent_block_hash token_ids block_size lora_id medium "
    "lora_name extra_keys group_idx kv_cache_spec_kind kv_cache_spec_sliding_window",
    "vllm.distributed.kv_events:BlockRemoved": "block_hashes medium group_idx",
    "vllm.forward_context:ForwardContext": "attn_metadata cudagraph_runtime_mode",
    "vllm.v1.core.block_pool:BlockPool": "get_new_blocks(num_blocks) get_cached_block(block_hash,kv_cache_group_ids) "
    "hash_block_size kv_event_queue enable_kv_cache_events",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "get_blocks(request_id) block_pool kv_cache_event_metadata",
    "vllm.v1.core.kv_cache_manager:KVCacheBlocks": "blocks",
    "vllm.v1.core.kv_cache_utils": "generate_block_hash_extra_keys(request,start_token_idx,end_token_idx,start_mm_idx) "
    "maybe_convert_block_hash to_event_extra_keys",
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": "block_id is_null",
    "vllm.v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens preempted_req_ids has_sync_kv_loads",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "num_blocks kv_cache_groups kv_cache_layout needs_kv_cache_zeroing "
    "cache_hit_alignment_tokens prefix_cacheable_group_ids",
    "vllm.v1.kv_cache_interface:KVCacheGroup": "block_size layer_names kv_cache_specs manager_cls manager_config "
    "host_resident prefix_cacheable sliding_window_reach",
    "vllm.v1.kv_cache_interface:KVCacheSpec": "num_heads num_states state_content_size_bytes",
    "vllm.v1.metrics.cache_hit_source:CacheHitSource": "HOST DISK",
    "vllm.v1.outputs:KVConnectorOutput": "kv_connector_worker_meta invalid_block_ids",
    "vllm.v1.request:Request": "request_id priority lora_request cache_salt mm_features prompt_embeds all_token_ids "
    "num_tokens num_computed_tokens block_hashes kv_cache_report_mode",
}


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def check_contract(version: str, contract: Mapping[str, str] = CONTRACT) -> None:
    """Raises RuntimeError with what is missing. KVATLAS_ANY_VLLM=1 is for a build whose version number is too low."""
    if release_of(version) < OLDEST_RELEASE and os.environ.get("KVATLAS_ANY_VLLM") != "1":
        oldest = ".".join(map(str, OLDEST_RELEASE))
        raise RuntimeError(f"the kvatlas connector needs vLLM {oldest} or later, not {version}")
    _refuse(version, [problem for owner, members in contract.items() for problem in _problems(owner, members)])


def check_overrides(connector: type, version: str) -> None:
    """vLLM would never call a hook that it has renamed, and the connector would then miss what it must hear."""
    problems = [f"it requires a method {name}" for name in sorted(getattr(connector, "__abstractmethods__", ()))]
    for name in vars(connector):
        if name.startswith("_"):
            continue
        original = next((getattr(base, name) for base in connector.__bases__ if hasattr(base, name)), None)
        if original is None:
            problems.append(f"its connectors no longer have {name}")
        elif callable(original) and callable(ours := getattr(connector, name)):
            theirs, own = _parameters(original), _parameters(ours)
            if theirs != own:
                problems.append(f"{name} takes ({', '.join(theirs)}), not ({', '.join(own)})")
    _refuse(version, problems)


def _refuse(version: str, problems: list[str]) -> None:
    if problems:
        newest = ".".join(map(str, NEWEST_TESTED_RELEASE))
        raise RuntimeError(
            f"the kvatlas connector does not fit vLLM {version}: {'; '.join(problems)}. Upgrade kvatlas, or use vLLM "
            f"{newest}"
        )


def _problems(owner_name: str, members: str) -> Iterator[str]:
    module, _, class_name = owner_name.partition(":")
    try:
        owner = importlib.import_module(module)
        owner = getattr(owner, class_name) if class_name else owner
    except (ImportError, AttributeError) as error:
        yield f"{owner_name} cannot be imported ({error})"
        return
    for member in members.split():
        name, _, listed = member.rstrip(")").partition("(")
        if not _has(owner, name):
            yield f"{owner_name} has no {name}"
        elif listed and (found := _parameters(getattr(owner, name)))[: listed.count(",") + 1] != listed.split(","):
            yield f"{owner_name}.{name} takes ({', '.join(found)}), not ({listed.replace(',', ', ')})"


def _has(owner: Any, name: str) -> bool:
    """Also finds the fields of a data class, and the attributes that a constructor sets."""
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(base)
        or name in getattr(getattr(inspect.unwrap(base.__init__), "__code__", None), "co_names", ())
        for base in getattr(owner, "__mro__", ())
    )


def _parameters(function: Any) -> list[str]:
    found = inspect.signature(function).parameters.values()
    return [each.name for each in found if each.name != "self" and each.kind is not each.VAR_KEYWORD]
