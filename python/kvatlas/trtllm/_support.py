"""Reads from TensorRT-LLM's arguments what the bytes of its cache mean, and refuses what the connector cannot serve."""

from typing import Any

from kvatlas._offload.identity import local_weights
from kvatlas._offload.settings import Settings


def check_engine(arguments: Any, settings: Settings) -> None:
    """Raises ValueError with the reason if the engine cannot be served."""
    cache = arguments.kv_cache_config
    refusals = {
        "block reuse is off; set kv_cache_config.enable_block_reuse": not cache.enable_block_reuse,
        "it has attention windows, whose blocks are freed as they slide": cache.max_attention_window,
        "it uses speculative decoding, which moves blocks without telling a connector": arguments.speculative_config,
        "it uses pipeline or context parallelism, and only tensor parallelism is served": (
            arguments.pipeline_parallel_size * arguments.context_parallel_size > 1
        ),
        "blocks are checked in the host tier before they are offered, so set KVATLAS_HOST_CACHE_GB": (
            not settings.has_host
        ),
        "its events are polled for the routers, so set KVATLAS_URL and kv_cache_config.event_buffer_max_size": (
            settings.nats and not (settings.url and cache.event_buffer_max_size)
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(f"the kvatlas connector cannot serve this engine: {reason}")


def weights_revision(arguments: Any, settings: Settings) -> str:
    """The `revision` setting replaces the files' times, which change when they are copied."""
    weights = settings.revision or local_weights(str(arguments.model), arguments.revision)
    return repr((weights, str(arguments.load_format)))


def kv_format(arguments: Any, pool: Any, version: str) -> str:
    cache = arguments.kv_cache_config
    types = (str(arguments.dtype), str(pool.dtype), cache.dtype)
    return repr(("trtllm", version, types, tuple(pool.shape[1:]), cache.tokens_per_block, arguments.attn_backend))
