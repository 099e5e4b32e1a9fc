"""vLLM's own scheduler, cache manager and KV tensors, with the connector on both sides and a made-up model.

The model writes into each token's place a number that depends on all that the real keys would: the tokens so far, the
adapter, the salt, the images, the embeddings, the rank, the layer and the head. Before a request goes on, all its
places are checked.
"""

import copy
import itertools
import math
import os
import pickle
import zlib
from collections import deque
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, BLOCKS, HEADS, RANKS = 16, 24, 2, 2
LAYERS = ["layer0", "layer1", "layer2"]
SPEC = interface.AttentionSpec(block_size=BLOCK, num_kv_heads=HEADS, head_size=2, dtype=torch.int32)
CONNECTOR = {"kv_connector": "KvatlasConnector", "kv_connector_module_path": "kvatlas.vllm", "kv_role": "kv_both"}

BASE_CONFIG = EngineArgs(
    model=os.environ["KVATLAS_TEST_MODEL"],
    skip_tokenizer_init=True,
    enforce_eager=True,
    block_size=BLOCK,
    max_model_len=320,
    max_num_seqs=6,
    max_num_batched_tokens=80,
    enable_prefix_caching=True,
).create_engine_config()
kv_cache_utils.init_none_hash(sha256)
HASHER = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
IDS = itertools.count()


def make_config(settings, beside=None):
    config = copy.deepcopy(BASE_CONFIG)
    transfer = CONNECTOR | {"kv_connector_extra_config": settings}
    if beside:
        transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_load_failure_policy": "recompute"} | {
            "kv_connector_extra_config": {"connectors": [beside, transfer]}
        }
    config.kv_transfer_config = KVTransferConfig(**transfer)
    config.scheduler_config.disable_hybrid_kv_cache_manager = beside is not None
    config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = RANKS
    return config


def make_cache_config(layout="LBNHC", layers=None, retention=0):
    """Each of `layers` describes the layers of one cache group. There are BLOCKS blocks for each group."""
    groups = [
        interface.KVCacheGroup.from_layers({f"{name}.{index}": layer for name in LAYERS})
        for index, layer in enumerate(layers or [FullAttentionManager.layer_config(SPEC)])
    ]
    cache = interface.KVCacheConfig(BLOCKS * len(groups), [], groups, retention, kv_cache_layout=layout)
    cache.needs_kv_cache_zeroing = cache.has_mamba_layers
    return cache


def make_tensors(cache_config):
    """As in vLLM, every group's tensors lie over the same bytes."""
    layout, blocks, tensors = KVCacheLayout[cache_config.kv_cache_layout], cache_config.num_blocks, {}
    raw = torch.zeros(64 + blocks * cache_config.kv_cache_groups[0].page_size_bytes, dtype=torch.int8)
    for group in cache_config.kv_cache_groups:
        spec = group.kv_cache_specs[group.layer_names[0]]
        strides = interface.compute_layout_strides(spec, blocks, len(LAYERS), layout)
        tensor = interface.KVCacheTensor(len(raw), group.layer_names, strides[0], strides[1], offset=64)
        tensors.update(
            zip(group.layer_names, interface.create_kv_cache_views(raw, spec, blocks, layout, tensor), strict=True)
        )
    return tensors


def marks(request, tokens):
    images = [(image.identifier, image.mm_position.offset) for image in request.mm_features]
    lora = request.lora_request and (request.lora_request.lora_name, request.lora_request.lora_path)
    mark, result = zlib.crc32(repr((lora, request.cache_salt)).encode()), []
    if request.prompt_embeds is not None:
        tokens = request.prompt_embeds[: len(tokens)].tolist() + tokens[len(request.prompt_embeds) :]
    for position, token in enumerate(tokens):
        mark = zlib.crc32(repr((token, [image for image in images if image[1] == position])).encode(), mark)
        result.append(mark >> 2)
    return result


def attend(group, tensor, table, expected, start):
    """Checks the places that the tokens from `start` on can see, and fills theirs."""
    positions = torch.arange(len(expected))
    blocks, offsets = table[positions // group.block_size], positions % group.block_size
    values = expected[:, None, None] + torch.arange(tensor[0, :, 0].numel(), dtype=torch.int32).view(
        tensor.shape[1], -1
    )
    first = max(start - group.sliding_window_reach, 0) if group.sliding_window_reach else 0
    if chunk := getattr(group.manager_config.params, "attention_chunk_size", None):
        first = start // chunk * chunk
    is_right = torch.equal(tensor[blocks[first:start], :, offsets[first:start]], values[first:start])
    tensor[blocks[start:], :, offsets[start:]] = values[start:]
    return is_right


def recur(group, tensor, table, expected, start):
    """Checks the state after `start` tokens, and writes the state after the last."""
    states = tensor.view(torch.int32)
    is_right = start == 0 or bool((states[table[(start - 1) // group.block_size]] == expected[start - 1]).all())
    states[table[(len(expected) - 1) // group.block_size]] = expected[-1]
    return is_right


def next_token(mark):
    return 10 + int(mark) % 50


class Rig:
    def __init__(self, settings, overlap=False, beside=None, change=lambda config: None, **cache):
        """With `overlap`, a step is scheduled before the last has run, as with asynchronous scheduling."""
        config, cache_config = make_config(settings, beside), make_cache_config(**cache)
        self.groups, self.blocks = cache_config.kv_cache_groups, cache_config.num_blocks
        sizes = [group.block_size for group in self.groups]
        config.cache_config.num_gpu_blocks = self.blocks
        config.scheduler_config.async_scheduling = overlap
        change(config)
        self.workers, self.tensors = [], [make_tensors(cache_config) for _ in range(RANKS)]
        for rank, tensors in enumerate(self.tensors):
            own = copy.deepcopy(config)
            own.parallel_config.rank = rank
            self.workers.append(KVConnectorFactory.create_connector(own, KVConnectorRole.WORKER, cache_config))
            self.workers[-1].register_kv_caches(tensors)
        kind = AsyncScheduler if overlap else Scheduler
        outputs = StructuredOutputManager(config)
        self.scheduler = kind(config, cache_config, outputs, math.lcm(*sizes), BLOCK, collect_stats=True)
        self.connector = self.scheduler.connector.sub_connectors[1] if beside else self.scheduler.connector
        self.aggregator = KVOutputAggregator(RANKS)
        self.depth, self.queue = int(overlap), deque()
        self.requests, self.tokens, self.first_hit, self.loads_reported = {}, {}, {}, []

    def close(self):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.shutdown()

    def add(self, tokens, max_tokens=1, **options):
        parameters = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        request = Request(str(next(IDS)), list(tokens), parameters, None, block_hasher=HASHER, **options)
        self.requests[request.request_id], self.tokens[request.request_id] = request, list(tokens)
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        output = self.scheduler.schedule()
        drafts = output.scheduled_spec_decode_tokens
        work = [
            (name, self.requests[name].num_computed_tokens - count, count, self._table(name), drafts.get(name, []))
            for name, count in output.num_scheduled_tokens.items()
        ]
        self.queue.append((output, work))
        while len(self.queue) > self.depth:
            self._run_oldest()

    def draft(self, request, right):
        """Proposes three tokens, of which the model will accept the first `right`."""
        tokens = list(self.tokens[request.request_id])
        for position in range(3):
            tokens.append(next_token(marks(request, tokens)[-1]) if position < right else 0)
        self.scheduler.update_draft_token_ids(DraftTokenIds([request.request_id], [tokens[-3:]]))

    def finish(self):
        while self.scheduler.has_requests():
            self.step()
        while self.queue or self.scheduler.has_requests():
            self._run_oldest() if self.queue else self.step()
        while self.connector._tiers.offloader.events_pending:
            self.step()

    def serve(self, tokens, **options):
        """Returns the tokens that were not computed."""
        request = self.add(tokens, **options)
        self.finish()
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return self.first_hit[request.request_id]

    def wipe_device(self):
        assert self.scheduler.reset_prefix_cache()
        for tensors in self.tensors:
            for tensor in tensors.values():
                tensor.fill_(-1)

    def stats(self, tier):
        return self.connector._tiers.offloader.stats(tier)

    def _table(self, name):
        return [torch.tensor(ids) for ids in self.scheduler.kv_cache_manager.get_block_ids(name)]

    def _run_oldest(self):
        output, work = self.queue.popleft()
        for worker, tensors in zip(self.workers, self.tensors, strict=True):
            for tensor in tensors.values() if output.new_block_ids_to_zero else ():
                tensor[output.new_block_ids_to_zero] = 0
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(output.kv_connector_metadata)))
            if output.has_sync_kv_loads:
                worker.start_load_kv(SimpleNamespace(attn_metadata={}, cudagraph_runtime_mode=CUDAGraphMode.NONE))
            for name in tensors if work else ():
                worker.wait_for_layer_load(name)
        sampled = [self._forward(*item) for item in work]
        names, results = [item[0] for item in work], []
        for worker in self.workers:
            worker.finish_forward()
            done = worker.get_transfer_results(output.finished_req_ids)
            result = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
            result.kv_connector_output = KVConnectorOutput(
                finished_sending=done.finished_sending,
                finished_recving=done.finished_recving,
                failed_recving=done.failed_recving,
                invalid_block_ids=worker.get_block_ids_with_load_errors(),
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
            results.append(result)
            worker.clear_connector_metadata()
        merged = self.aggregator.aggregate(results)
        self.loads_reported += merged.kv_connector_output.finished_recving or ()
        self.scheduler.update_from_output(output, merged)

    def _forward(self, name, start, count, table, drafts=()):
        self.first_hit.setdefault(name, start)
        tokens, end = self.tokens[name], start + count
        expected = torch.tensor(marks(self.requests[name], [*tokens, *drafts][:end]), dtype=torch.int32)
        layers = [
            (index, name, tensors)
            for tensors in self.tensors
            for index, group in enumerate(self.groups)
            for name in group.layer_names
        ]
        for number, (index, layer, tensors) in enumerate(layers):
            run = recur if self.groups[index].manager_cls is MambaManager else attend
            assert run(self.groups[index], tensors[layer], table[index], expected + 100 * number, start), (
                f"{name} has wrong keys"
            )
        if end < len(tokens):
            return []
        known = len(tokens)
        for draft in [*drafts, None]:
            tokens.append(next_token(expected[len(tokens) - 1]))
            if tokens[-1] != draft:
                break
        return tokens[known:]
