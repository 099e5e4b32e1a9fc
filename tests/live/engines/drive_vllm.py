"""usage: drive_vllm.py VARIANT ENDPOINT REPLAY_ENDPOINT. Runs in a Python that has vLLM."""

import itertools
import os
import sys
import time

import driver
import torch
import vllm
from vllm.distributed.kv_events import KVEventBatch, ZmqEventPublisher
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

variant, endpoint, replay_endpoint = sys.argv[1:]
os.environ["VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES"] = "0" if variant == "bytes" else "1"

BLOCK, CHUNK = 16, 48
spec = interface.AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
layers = [managers.FullAttentionManager.layer_config(spec)]
if variant == "hybrid":
    layers.insert(0, managers.SlidingWindowManager.layer_config(spec, sliding_window=2 * BLOCK))
groups = [interface.KVCacheGroup.from_layers({f"layer{i}": layer}) for i, layer in enumerate(layers)]
config = interface.KVCacheConfig(num_blocks=64 * len(groups), kv_cache_tensors=[], kv_cache_groups=groups)
cache = KVCacheManager(config, 1024, BLOCK, BLOCK, enable_kv_cache_events=True)
kv_cache_utils.init_none_hash(sha256)
hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
ids = itertools.count()


def handle(given):
    if given["kind"] == "reset":
        assert cache.reset_prefix_cache()
        return None
    name, image = given["lora_name"], given.get("image")
    request = Request(
        str(next(ids)),
        given["token_ids"],
        vllm.SamplingParams(max_tokens=1),
        None,
        mm_features=image and [MultiModalFeatureSpec(None, "image", image["id"], PlaceholderRange(image["at"], 8))],
        lora_request=name and LoRARequest(name, len(name), "unused"),
        cache_salt=given["cache_salt"],
        block_hasher=hasher,
    )
    blocks, cached, *_ = cache.get_computed_blocks(request)
    hit = (cached, blocks)
    for start in range(cached, request.num_tokens, CHUNK):
        cache.new_step_starts()
        length = min(CHUNK, request.num_tokens - start)
        assert cache.allocate_slots(request, length, *hit) is not None
        request.num_computed_tokens, hit = start + length, ()
    cache.free(request)
    return cached


publisher = ZmqEventPublisher(0, endpoint, replay_endpoint)
driver.serve(vllm.__version__, handle, lambda: KVEventBatch(time.time(), cache.take_events()), publisher)
