"""usage: drive_vllm_hybrids.py FOLDER REQUESTS [VARIANT...]. Runs in a Python that has vLLM.

Sends chats through vLLM's own scheduler, cache manager and offloading connector, set up as for a hybrid model. No model
runs and no byte is copied. FOLDER/model must hold any model's configuration. Each variant leaves FOLDER/VARIANT.jsonl,
with the event batches and the hit of each request.
"""

import base64
import copy
import itertools
import json
import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from vllm import SamplingParams
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

PAGE_BYTES = 4096


def attention(block_size):
    return interface.AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float32)


def full(block_size=16):
    return managers.FullAttentionManager.layer_config(attention(block_size))


def window(tokens, block_size=16):
    return managers.SlidingWindowManager.layer_config(attention(block_size), sliding_window=tokens)


def mamba(block_size=16):
    spec = interface.MambaSpec(block_size=block_size, shapes=((2 * block_size,),), dtypes=(torch.float32,))
    return managers.MambaManager.layer_config(spec, enable_prefix_caching=True)


@dataclass
class Variant:
    groups: list
    blocks: int
    # vLLM's default of 0 keeps a window or a state only where a prompt ends or prompts part. None keeps all.
    retention: int | None = 0
    host_blocks: int = 0
    offloading: dict | None = None
    match_unit: int | None = None


DESCRIBED = {"self_describing_kv_events": True}
VARIANTS = {
    "window": Variant([window(64), window(64), full()], 130),
    "window-dense": Variant([window(64), full(), window(40)], 200, retention=None),
    "window-larger-blocks": Variant([full(), window(64, 32)], 110),
    "window-smaller-blocks": Variant([window(64), full(32)], 70),
    "mamba": Variant([mamba(), mamba(), mamba(), full()], 110),
    "mamba-dense": Variant([full(), mamba()], 100, retention=None),
    "mamba-partial-blocks": Variant([mamba(32), full(32)], 50, match_unit=16),
    "window-and-mamba": Variant([full(), window(48), mamba()], 120),
    "window-offloaded": Variant([window(64), full()], 60, host_blocks=250),
    "window-offloaded-in-chunks": Variant([window(64), full()], 60, 0, 250, DESCRIBED | {"blocks_per_chunk": 2}),
    "mamba-offloaded": Variant([mamba(), mamba(), full()], 60, host_blocks=200, offloading=DESCRIBED),
}


class Engine:
    def __init__(self, config, variant):
        config = copy.deepcopy(config)
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True)
        config.kv_events_config.publisher = "null"
        config.cache_config.num_gpu_blocks = variant.blocks
        config.cache_config.block_size = math.gcd(*(layer.spec.block_size for layer in variant.groups))
        config.cache_config.prefix_match_unit = variant.match_unit
        config.cache_config.prefix_cache_retention_interval = variant.retention
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        if variant.host_blocks:
            settings = {"cpu_bytes_to_use": variant.host_blocks * PAGE_BYTES} | (variant.offloading or {})
            config.kv_transfer_config = KVTransferConfig(
                kv_connector="OffloadingConnector", kv_role="kv_both", kv_connector_extra_config=settings
            )
        layers = {f"layer{number}": layer for number, layer in enumerate(variant.groups)}
        groups = [interface.KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
        cache = interface.KVCacheConfig(variant.blocks, [], groups, variant.retention, kv_cache_layout="LBNHC")
        cache.pipeline_stages = (interface.KVCacheStage(PAGE_BYTES, frozenset(layers)),)
        cache.global_kv_cache_groups = tuple(groups)
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        cache.hash_block_size = sizes[1]
        cache.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(cache, config, *sizes)
        self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), *sizes)
        self.scheduler.kv_event_publisher.publish = self.publish
        self.hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
        is_full = [issubclass(group.manager_cls, managers.FullAttentionManager) for group in groups]
        self.records = [{"kind": "start", "block_size": groups[is_full.index(True)].block_size}]
        self.ids, self.preemptions = itertools.count(), 0

    def publish(self, batch):
        batch.ts, batch.data_parallel_rank = 0.0, 0
        payload = base64.b64encode(msgspec.msgpack.encode(batch)).decode()
        self.records.append({"kind": "frames", "payload_b64": payload})

    def step(self):
        output = self.scheduler.schedule()
        requests = [self.scheduler.requests[name] for name in output.num_scheduled_tokens]
        sampled = [[7] if each.num_computed_tokens >= each.num_tokens else [] for each in requests]
        result = ModelRunnerOutput(req_ids=list(output.num_scheduled_tokens), sampled_token_ids=sampled)
        if jobs := output.kv_connector_metadata:
            done = OffloadingWorkerMetadata(completed_jobs=dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1))
            loaded = {job.req_id for job in jobs.load_jobs.values() if not job.sync}
            result.kv_connector_output = KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=done)
        self.scheduler.update_from_output(output, result)

    def serve(self, prompts):
        """Runs the prompts together. Only the hit of one that runs alone can be known beforehand, and is recorded."""
        requests = []
        for prompt in prompts:
            parameters = SamplingParams(max_tokens=prompt["max_tokens"], ignore_eos=True)
            name, tokens, salt = str(next(self.ids)), list(prompt["token_ids"]), prompt["cache_salt"]
            requests.append(Request(name, tokens, parameters, None, cache_salt=salt, block_hasher=self.hasher))
            self.scheduler.add_request(requests[-1])
        place, hit = len(self.records), requests[0].prefill_stats
        while self.scheduler.has_requests():
            self.step()
        self.step()  # sends the events of the last offloads
        self.preemptions += sum(request.num_preemptions for request in requests)
        if len(prompts) == 1:
            found = {"gpu_tokens": hit.num_local_cached_tokens, "cached_tokens": hit.num_cached_tokens}
            self.records.insert(place, {"kind": "request"} | prompts[0] | found)


def prompts(seed):
    """Chats under a few system prompts: new ones, next turns, repeats and edits. Many end on a block's edge."""
    rng = random.Random(seed)

    def text(length):
        return [rng.randrange(10, 120) for _ in range(length)]

    systems, earlier = [[], text(70), text(96)], []
    while True:
        prompt = {"token_ids": rng.choice(systems) + text(rng.randrange(1, 80)), "cache_salt": rng.choice([None, "a"])}
        if earlier and rng.random() < 0.75:
            old = rng.choice(earlier[-6:] if rng.random() < 0.6 else earlier[-30:])
            tokens = old["token_ids"] + [7] * old["max_tokens"] + text(rng.randrange(1, 50))
            edited = old["token_ids"][: rng.randrange(len(old["token_ids"]))] + text(rng.randrange(1, 30))
            if len(tokens) < 300:
                prompt = old | {"token_ids": rng.choice([tokens, tokens, tokens, old["token_ids"], edited])}
        tokens = prompt["token_ids"] + text(rng.choice([0, 0, 0, -len(prompt["token_ids"]) % 16]))
        earlier.append(prompt | {"token_ids": tokens, "max_tokens": rng.choice([1, 1, 5, 40])})
        yield earlier[-1]


def main(folder, count, *names):
    config = EngineArgs(
        model=f"{folder}/model",
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=32,
        max_model_len=512,
        max_num_seqs=8,
        max_num_batched_tokens=96,
        enable_prefix_caching=True,
        async_scheduling=False,
    ).create_engine_config()
    kv_cache_utils.init_none_hash(sha256)
    for name in names or VARIANTS:
        engine, traffic = Engine(config, VARIANTS[name]), prompts(name)
        for number in range(int(count)):
            if number % 20 == 19:
                engine.serve([prompt | {"max_tokens": 130} for prompt in itertools.islice(traffic, 8)])
            # After a reset, two chunks that start alike look like a connector that was emptied too. The manual says so.
            if number % 200 == 50 and "chunks" not in name:
                assert engine.scheduler.reset_prefix_cache()
                engine.serve([{"token_ids": [5], "cache_salt": None, "max_tokens": 1}] * 2)
            engine.serve([next(traffic)])
        engine.records[0]["preemptions"] = engine.preemptions
        lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in engine.records)
        Path(folder, f"{name}.jsonl").write_text("".join(lines))
        engine.scheduler.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
