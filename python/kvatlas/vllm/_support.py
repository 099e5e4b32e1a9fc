"""Start-up checks that refuse the vLLM versions, models and configurations that the connector does not support."""

import os
import re
from typing import Any

from kvatlas.vllm._settings import Settings

SUPPORTED_RELEASE = (0, 35)


def check_version(version: str) -> None:
    """Refuses other minor releases, whose connector interface or KV layout may differ without causing an error."""
    release = tuple(int(part) for part in re.findall(r"\d+", version)[:2])
    if release == SUPPORTED_RELEASE or os.environ.get("KVATLAS_ANY_VLLM") == "1":
        return
    supported = ".".join(map(str, SUPPORTED_RELEASE))
    raise RuntimeError(
        f"the kvatlas connector supports vLLM {supported}, not {version}; set KVATLAS_ANY_VLLM=1 to try it anyway"
    )


def check_engine(config: Any, kv_cache_config: Any, settings: Settings) -> None:
    if reason := _model_problem(config, kv_cache_config) or _deployment_problem(config, settings):
        raise ValueError(f"the kvatlas connector cannot serve this engine: {reason}")


def _model_problem(config: Any, kv_cache_config: Any) -> str | None:
    groups = kv_cache_config.kv_cache_groups
    if config.model_config.runner_type != "generate":
        return "it is not a generative model"
    if len(groups) != 1:
        return f"its KV cache has {len(groups)} groups, and only models whose layers share one block table are served"
    if (manager := groups[0].manager_cls.__name__) != "FullAttentionManager" or groups[0].host_resident:
        return f"its blocks are kept by {manager}, and only full attention and MLA on the device are served"
    if not config.cache_config.enable_prefix_caching:
        return "prefix caching is off; pass --enable-prefix-caching, if the model allows it"
    if kv_cache_config.hash_block_size not in (None, groups[0].block_size):
        return f"it matches prefixes in steps of {kv_cache_config.hash_block_size} tokens, not in whole blocks"
    return None


def _deployment_problem(config: Any, settings: Settings) -> str | None:
    parallel = config.parallel_config
    if config.kv_transfer_config.kv_role != "kv_both":
        return "the connector both stores and loads, so its kv_role must be kv_both"
    if parallel.world_size != parallel.tensor_parallel_size or parallel.decode_context_parallel_size > 1:
        return "it uses pipeline or context parallelism, and only tensor and data parallelism are served"
    if parallel.distributed_executor_backend == "external_launcher":
        return "with external_launcher every rank has a scheduler of its own"
    if parallel.nnodes_within_dp > 1 and not settings.leader_address.startswith("tcp://"):
        return "its ranks are on several hosts, so set leader_address to tcp://HOST:PORT on the scheduler's host"
    return None
