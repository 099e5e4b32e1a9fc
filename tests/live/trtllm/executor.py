"""Calls a connector in the order of TensorRT-LLM's PyExecutor, with a prefix cache, chunked prefill and polled events.

Its model writes into each token's place bytes that depend on the tokens so far, the salt, the rank and the layer, and
compares every byte of the places before it.
"""

import copy
import itertools
import pickle
import zlib
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fake_trtllm as events
import torch
from stand_in import RequestData, World, this_rank

BLOCK, CHUNK, LAYERS, HEADS, HEAD_SIZE = 32, 128, 3, 2, 64
BLOCK_BYTES = LAYERS * 2 * HEADS * BLOCK * HEAD_SIZE * 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = itertools.count()


def llm_args(model, ranks=1, **changes):
    cache = {"enable_block_reuse": True, "max_attention_window": None, "event_buffer_max_size": 1024}
    cache = SimpleNamespace(**cache | changes.pop("cache", {}), tokens_per_block=BLOCK, dtype="auto")
    fields = {"model": model, "revision": None, "load_format": "auto", "dtype": "auto", "attn_backend": "TRTLLM"}
    fields |= {"tensor_parallel_size": ranks, "pipeline_parallel_size": 1, "context_parallel_size": 1}
    return SimpleNamespace(**fields | {"speculative_config": None, "kv_cache_config": cache} | changes)


class Request:
    def __init__(self, tokens, output=2, cache_salt=None, lora_task_id=None, reused_part=0, takes_at_most=10**9):
        self.request_id, self.tokens, self.length = next(IDS), list(tokens), len(tokens) + output
        self.cache_salt, self.lora_task_id = cache_salt, lora_task_id
        self.reused_part, self.takes_at_most = reused_part, takes_at_most
        self.context_current_position, self.table, self.told = 0, [], (0, 0)

    def get_tokens(self, beam):
        return list(self.tokens)

    def marks(self):
        start = zlib.crc32(repr((self.cache_salt, self.lora_task_id)).encode())
        return list(
            itertools.accumulate(self.tokens, lambda mark, token: zlib.crc32(b"%d" % token, mark), initial=start)
        )[1:]

    def names(self, tokens):
        return self.marks()[BLOCK - 1 : tokens : BLOCK]


class Executor:
    def __init__(self, arguments, server, blocks=48):
        from kvatlas import trtllm

        ranks, self.server = arguments.tensor_parallel_size, server
        shape = (blocks, LAYERS, 2, HEADS * BLOCK * HEAD_SIZE)
        self.pools = [torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE) for _ in range(ranks)]
        self.streams = [torch.cuda.Stream() if DEVICE == "cuda" else None for _ in range(ranks)]
        self.world, self.threads = World(ranks), ThreadPoolExecutor(ranks)
        self.free, self.cached = list(range(blocks)), OrderedDict()
        self.workers = [trtllm.KvatlasWorker(arguments) for _ in range(ranks)]
        self.scheduler = trtllm.KvatlasScheduler(arguments)
        self._on_ranks(lambda rank: self.workers[rank].register_kv_caches(self.pools[rank]))
        server.restart()
        server.send(events.created(blocks, 0))

    def close(self):
        for worker in self.workers:
            worker.shutdown()

    def _on_ranks(self, action):
        def run(rank):
            this_rank.number, this_rank.world = rank, self.world
            with torch.cuda.stream(self.streams[rank]):
                action(rank)

        list(self.threads.map(run, range(len(self.pools))))

    def serve(self, *requests, fails=False):
        """Runs them as one batch. Returns the tokens that each did not compute. With `fails`, the first step raises."""
        hits = [self._admit(request) for request in requests]
        running = list(requests)
        while running:
            self._step(running, fails)
            for request in [each for each in running if fails or len(each.tokens) == each.length]:
                running.remove(request)
                assert self.scheduler.request_finished(request, request.table) is False
                self._free(request)
        return hits

    def _take(self, request, tokens):
        while len(request.table) * BLOCK < tokens:
            if not self.free:
                name, block = self.cached.popitem(last=False)
                self.server.send(events.removed(name))
                self.free.append(block)
            request.table.append(self.free.pop())

    def _admit(self, request):
        names = itertools.takewhile(self.cached.__contains__, request.names(len(request.tokens) - 1))
        request.table = [self.cached.pop(name) for name in names]
        request.reused_blocks, local = len(request.table), len(request.table) * BLOCK + request.reused_part
        self._take(request, len(request.tokens))
        self._on_ranks(lambda rank: self._write(request, rank, local - request.reused_part, local))
        offered, in_background = self.scheduler.get_num_new_matched_tokens(copy.copy(request), local)
        assert not in_background and local + offered < len(request.tokens)
        request.local, request.context_current_position = local, local + min(offered, request.takes_at_most)
        self.scheduler.update_state_after_alloc(request, list(request.table))
        return request.context_current_position

    def _step(self, running, fails):
        output, work = SimpleNamespace(new_requests=[], cached_requests=[]), []
        for request in running:
            start, (tokens_told, blocks_told) = request.context_current_position, request.told
            end = min(start + CHUNK, len(request.tokens))
            self._take(request, end)
            news = request.tokens[tokens_told:], request.table[blocks_told:]
            data = RequestData(request.request_id, *news, start if tokens_told else request.local, end - start)
            (output.cached_requests if tokens_told else output.new_requests).append(data)
            request.told = len(request.tokens), len(request.table)
            work.append((request, start, end))
        message = pickle.dumps(self.scheduler.build_connector_meta(output))
        self._on_ranks(lambda rank: self._forward(rank, pickle.loads(message), None if fails else work))
        for request, _, end in [] if fails else work:
            request.context_current_position = end
            request.tokens += [end] * (end == len(request.tokens))

    def _forward(self, rank, message, work):
        worker, stream = self.workers[rank], self.streams[rank]
        worker.bind_connector_meta(message)
        worker.start_load_kv(stream)
        if work is None:
            return
        for request, start, end in work:
            assert torch.equal(self._read(request, rank)[:start], self._content(request, rank)[:start])
            self._write(request, rank, start, end)
        worker.wait_for_save(stream)
        assert worker.get_finished([], []) == ([], [])

    def _pages(self, rank):
        """The pool as [block, token, layer, K or V, head, content]."""
        return self.pools[rank].view(torch.int16).unflatten(3, (HEADS, BLOCK, HEAD_SIZE)).permute(0, 4, 1, 2, 3, 5)

    def _read(self, request, rank):
        return self._pages(rank)[request.table].flatten(0, 1)

    def _content(self, request, rank):
        places = torch.arange(1, LAYERS * 2 * HEADS * HEAD_SIZE + 1, device=DEVICE).view(LAYERS, 2, HEADS, HEAD_SIZE)
        marks = torch.tensor(request.marks(), device=DEVICE).view(-1, 1, 1, 1, 1)
        return ((marks + rank) * places % 32749).to(torch.int16)

    def _write(self, request, rank, start, end):
        tokens = torch.arange(start, end, device=DEVICE)
        blocks = torch.tensor(request.table, device=DEVICE)[tokens // BLOCK]
        self._pages(rank)[blocks, tokens % BLOCK] = self._content(request, rank)[start:end]

    def _free(self, request):
        names = request.names(request.context_current_position)
        for position in range(request.reused_blocks, len(names)):
            tokens = request.tokens[position * BLOCK : (position + 1) * BLOCK]
            block = events.block(names[position], tokens, cache_salt=request.cache_salt)
            self.server.send(events.stored(block, parent=names[position - 1] if position else None))
        self.cached.update(reversed(list(zip(names, request.table, strict=False))))
        self.free += request.table[len(names) :]

    def empty(self):
        """Evicts every block and overwrites it at once, without a word to the connector."""
        self.server.send(events.removed(*self.cached))
        self.free += self.cached.values()
        self.cached.clear()
        self._on_ranks(lambda rank: self.pools[rank].fill_(-1))
