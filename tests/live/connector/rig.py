"""vLLM's own scheduler, cache manager and KV tensors, with the connector on both sides and a made-up model.

The model writes into each token's place a number that depends on all that the real keys would: the tokens so far, the
adapter, the salt, the images, the embeddings, the rank, the layer and the head. Before a request goes on, all its
places are checked.
"""

import copy
import itertools
import os
import pickle
import zlib
from collections import deque

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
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
    config.scheduler_config.disable_hybrid_kv_cache_manager = True
    config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = RANKS
    config.cache_config.num_gpu_blocks = BLOCKS
    return config


def make_cache_config(layout="LBNHC", layer=None):
    layer = layer or FullAttentionManager.layer_config(SPEC)
    group = interface.KVCacheGroup.from_layers(dict.fromkeys(LAYERS, layer))
    return interface.KVCacheConfig(BLOCKS, [], [group], kv_cache_layout=layout)


def make_tensors(cache_config):
    layout, spec = KVCacheLayout[cache_config.kv_cache_layout], cache_config.kv_cache_groups[0].distinct_specs[0]
    strides = interface.compute_layout_strides(spec, BLOCKS, len(LAYERS), layout)
    raw = torch.zeros(64 + len(LAYERS) * BLOCKS * spec.page_size_bytes, dtype=torch.int8)
    tensor = interface.KVCacheTensor(len(raw), LAYERS, strides[0], strides[1], offset=64)
    return dict(zip(LAYERS, interface.create_kv_cache_views(raw, spec, BLOCKS, layout, tensor), strict=True))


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


def next_token(mark):
    return 10 + int(mark) % 50


class Rig:
    def __init__(self, settings, layout="LBNHC", overlap=False, beside=None, change=lambda config: None, spec=SPEC):
        """With `overlap`, a step is scheduled before the last has run, as with asynchronous scheduling."""
        config, cache_config = (
            make_config(settings, beside),
            make_cache_config(layout, FullAttentionManager.layer_config(spec)),
        )
        config.scheduler_config.async_scheduling = overlap
        change(config)
        self.workers, self.tensors = [], [make_tensors(cache_config) for _ in range(RANKS)]
        for rank, tensors in enumerate(self.tensors):
            own = copy.deepcopy(config)
            own.parallel_config.rank = rank
            self.workers.append(KVConnectorFactory.create_connector(own, KVConnectorRole.WORKER, cache_config))
            self.workers[-1].register_kv_caches(tensors)
        kind = AsyncScheduler if overlap else Scheduler
        self.scheduler = kind(config, cache_config, StructuredOutputManager(config), BLOCK, collect_stats=True)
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
        while self.queue:
            self._run_oldest()
        while self.connector._offloader.events_pending:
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
        return self.connector._offloader.stats(tier)

    def _table(self, name):
        return torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(name)[0])

    def _run_oldest(self):
        output, work = self.queue.popleft()
        for worker in self.workers:
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(output.kv_connector_metadata)))
        sampled = [self._forward(*item) for item in work]
        names, results = [item[0] for item in work], []
        for worker in self.workers:
            done = worker.get_transfer_results(output.finished_req_ids)
            result = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
            result.kv_connector_output = KVConnectorOutput(
                finished_sending=done.finished_sending,
                finished_recving=done.finished_recving,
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
        blocks, offsets = table[torch.arange(end) // BLOCK], torch.arange(end) % BLOCK
        for number, tensor in enumerate(tensor for tensors in self.tensors for tensor in tensors.values()):
            places = torch.arange(tensor[0, :, 0].numel(), dtype=torch.int32).view(tensor.shape[1], -1)
            values = expected[:, None, None] + places + 100 * number
            assert torch.equal(tensor[blocks[:start], :, offsets[:start]], values[:start]), f"{name} has wrong keys"
            tensor[blocks[start:], :, offsets[start:]] = values[start:]
        if end < len(tokens):
            return []
        known = len(tokens)
        for draft in [*drafts, None]:
            tokens.append(next_token(expected[len(tokens) - 1]))
            if tokens[-1] != draft:
                break
        return tokens[known:]
