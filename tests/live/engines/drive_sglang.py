"""usage: drive_sglang.py VARIANT ENDPOINT REPLAY_ENDPOINT. Runs in a Python that has SGLang."""

import hashlib
import sys
import time
from array import array
from importlib.metadata import version
from types import SimpleNamespace

import driver
import torch
from sglang.srt.disaggregation.kv_events import KVEventBatch, ZmqEventPublisher
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey

variant, endpoint, replay_endpoint = sys.argv[1:]
PAGE, CAPACITY = 16, 1024
params = CacheInitParams(
    disable=False,
    req_to_token_pool=None,
    token_to_kv_pool_allocator=SimpleNamespace(device="cpu", page_size=PAGE, free_segment=lambda *_, **__: None),
    page_size=PAGE,
    is_eagle=variant == "eagle",
    enable_kv_cache_events=True,
    dynamo_kv_event_format=variant == "dynamo",
)
cache = RadixCache(params)


def handle(given):
    if given["kind"] == "reset":
        return cache.reset()
    tokens, name = given["token_ids"], given["lora_name"]
    adapter_id = name and hashlib.sha256(name.encode()).hexdigest()[:32]
    params.kv_event_lora_names.register(SimpleNamespace(lora_id=adapter_id, extra_key=adapter_id), name)

    def key(some):
        return RadixKey(array("q", some), adapter_id, cache_salt=given["cache_salt"])

    cached = cache.match_prefix(MatchPrefixParams(key(tokens[:-1]))).device_prefix_len
    cache.insert(InsertParams(key(tokens), torch.arange(len(tokens))))
    cache.evict(EvictParams(num_tokens=max(0, cache.total_size() - CAPACITY)))
    return cached


publisher = ZmqEventPublisher(0, endpoint, replay_endpoint)
driver.serve(version("sglang"), handle, lambda: KVEventBatch(time.time(), cache.kv_events.take()), publisher)
