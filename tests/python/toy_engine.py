"""A small engine with a paged cache, which drives the connectors' shared Scheduler and Ranks as vLLM does.

Its model writes into each token's place a number that depends on the tokens so far, the adapter, the group, the rank
and the layer, and checks every place that it would read. It has no prefix cache of its own. Time passes only in its
steps.
"""

import itertools
import logging
import pickle
import uuid
import zlib
from collections import deque

import numpy
from harness import eventually
from kvatlas import KvCache, Tier
from kvatlas._offload.groups import CacheGroup, CacheGroups
from kvatlas._offload.placement import Placement
from kvatlas._offload.rank import Rank
from kvatlas._offload.scheduler import Scheduler
from kvatlas._offload.settings import Settings
from kvatlas._offload.tiers import Tiers

BLOCK, RANKS, PAGE = 8, 2, 16
LAYERS = {f"layer{position}": position for position in range(3)}
FULL = CacheGroup(0, "full", BLOCK)
IDS = itertools.count()


class Request:
    priority, cache_salt = 0, None

    def __init__(self, engine, tokens, output=1, adapter=None, on_device=0):
        self.id, self.engine, self.adapter, self.on_device = str(next(IDS)), engine, adapter, on_device
        self.all, self.prompt_length, self.length = list(tokens), len(tokens), len(tokens) + output
        self.computed, self.state, self.hit = 0, "waiting", None
        self.tables, self.kept, self.run = {}, {}, 0
        self._marks = [zlib.crc32(repr(adapter).encode())]

    def token_count(self):
        return len(self.all)

    def computed_tokens(self):
        return self.computed

    def tokens(self, start, end):
        return self.all[start:end]

    def extra_keys(self, first, end, block_size):
        return {}

    def block_ids(self, group, blocks):
        return [self.tables[group.index][position] for position in blocks]

    def cached_blocks(self, group, blocks):
        found = [(position, self.kept.get((group.index, position))) for position in blocks]
        return [(position, kept[0]) for position, kept in found if kept and self.engine.uses[kept[0]] == kept[1]]

    def marks(self, end):
        for token in self.all[len(self._marks) - 1 : end]:
            self._marks.append(zlib.crc32(b"%d" % token, self._marks[-1]))
        return self._marks[1 : end + 1]


class Engine:
    def __init__(self, settings, groups=(FULL,), blocks=64, overlap=False, by_layer=True, **options):
        """With `overlap`, a step is scheduled before the last one has run."""
        self.groups, self.now, self.seconds_per_token, self.budget = CacheGroups(groups), 0.0, 0.0, 40
        self.placement = Placement(Settings(**settings), uuid.uuid4().hex, RANKS)
        self.memory = numpy.zeros((RANKS, len(LAYERS), blocks, PAGE), numpy.int64)
        identity = {"model": "toy", "revision": "", "kv_format": ""}
        self.ranks = [
            Rank(self.placement, rank, KvCache.from_tensors(list(layers), blocks=blocks), LAYERS, **identity)
            for rank, layers in enumerate(self.memory)
        ]
        log = logging.getLogger("toy")
        self.tiers = Tiers(self.placement, self.groups, model="toy", log=log, keep_events=True, clock=lambda: self.now)
        self.scheduler = Scheduler(self.tiers, blocks, loads_by_layer=by_layer, **options)
        self.free, self.uses, self.depth = deque(range(blocks)), [0] * blocks, int(overlap)
        self.requests, self.queue, self.preempted, self.max_running = {}, deque(), [], 4
        self.announced_layers, self.layer_loads, self.preemptions, self.loads_reported = list(LAYERS), 0, 0, []

    def close(self):
        self.tiers.close()
        for rank in self.ranks:
            rank.worker.close()

    def stats(self, tier):
        return self.tiers.offloader.stats(tier)

    def add(self, tokens, **options):
        request = Request(self, tokens, **options)
        self.requests[request.id] = request
        self.scheduler.add(request.id, request)
        return request

    def serve(self, tokens, **options):
        """Returns the tokens that were not computed."""
        request = self.add(tokens, **options)
        self.finish()
        return request.hit

    def finish(self):
        def is_done():
            for _ in range(100):
                self.step()
                if not self.requests and not self.scheduler.needs_steps:
                    return True
            return False

        eventually(is_done)
        for _ in range(2):
            self.step()
        assert self.tiers.offloader.drain(60)
        self.memory[:, :, list(self.free)] = -1

    def end(self, request):
        """Finishes or aborts a request. The blocks of one that is loading are kept until that load is reported."""
        self.scheduler.finish(request.id)
        if request.state == "loading":
            request.state = "aborted"
        else:
            self._free(request)
            del self.requests[request.id]

    def preempt(self, request):
        self._free(request)
        request.state, request.computed, self.preemptions = "waiting", 0, self.preemptions + 1
        self.preempted.append(request.id)

    def step(self):
        scheduled, budget = {}, self.budget
        for request in sorted(self.requests.values(), key=lambda request: request.state == "waiting"):
            if request.state == "waiting" and not self.preempted:
                self._admit(request)
            if request.state == "running" and (tokens := min(budget, len(request.all) - request.computed)):
                if self._allocate(request, request.computed, request.computed + tokens):
                    scheduled[request.id], budget = tokens, budget - tokens
                else:
                    self.preempt(request)
        step = self.scheduler.build_step(scheduled, self.preempted)
        self.preempted, work = [], []
        for name, tokens in scheduled.items():
            request = self.requests[name]
            tables = {index: dict(table) for index, table in request.tables.items()}
            work.append((request, request.run, tables, request.computed, request.computed + tokens))
            request.computed += tokens
        self.queue.append((pickle.dumps(step), work))
        while len(self.queue) > self.depth:
            self._run(*self.queue.popleft())

    def _admit(self, request):
        if sum(other.state != "waiting" for other in self.requests.values()) >= self.max_running:
            return
        start = request.on_device
        offer = self.scheduler.lookup(request.id, start)
        if offer is None:
            return
        end = start + offer.tokens
        request.tables = {group.index: {} for group in self.groups.all}
        wanted = [(group, position) for group in self.groups.all for position in group.needed(0, end)]
        if len(wanted) + 8 * len(self.groups.all) > len(self.free):
            return
        for group, position in wanted:
            self._take(request, group, position)
            if (position + 1) * group.block_size <= start:
                for rank, layer in numpy.ndindex(RANKS, len(LAYERS)):
                    page = self.memory[rank, layer, request.tables[group.index][position]]
                    page[:] = self._page(request, group, position, start, rank, layer)
        self.scheduler.admit(request.id, offer.tokens)
        request.computed, request.state = end, "loading" if offer.in_background else "running"

    def _allocate(self, request, start, end):
        """As in vLLM by default, only the windows and states that reach the prompt's last whole unit are kept."""
        unit = self.groups.unit
        for group in self.groups.all:
            size, table = group.block_size, request.tables[group.index]
            for position in range(start // size, -(-end // size)):
                if position not in table:
                    if not self.free:
                        return False
                    self._take(request, group, position)
        for group in self.groups.others:
            for position in group.needed(0, (request.prompt_length - 1) // unit * unit):
                if start < (position + 1) * group.block_size <= end:
                    block = request.tables[group.index][position]
                    request.kept[group.index, position] = block, self.uses[block]
        return True

    def _take(self, request, group, position):
        block = request.tables[group.index][position] = self.free.popleft()
        self.uses[block] += 1
        self.scheduler.handed_out([block])

    def _free(self, request):
        # The blocks are reused at once, which is the hardest case for copies that still read them.
        self.free.extendleft(block for table in request.tables.values() for block in table.values())
        request.tables, request.run = {}, request.run + 1

    def _page(self, request, group, position, tokens, rank, layer):
        """What a block holds once `tokens` tokens have been computed. A state is the same for all of its tokens."""
        marks = request.marks(min(tokens, (position + 1) * group.block_size))[position * group.block_size :]
        page = numpy.zeros(PAGE, numpy.int64)
        page[: len(marks)] = marks[-1] if group.kind == "state" else marks
        return page + 1000 * group.index + 10 * rank + layer

    def _run(self, step, work):
        self.layer_loads += pickle.loads(step).layer_load is not None
        wrong = set()
        for number, rank in enumerate(self.ranks):
            rank.begin_step(pickle.loads(step))
            rank.before_forward(announces_layers=True)
            for name, layer in LAYERS.items() if work else ():
                if name in self.announced_layers:
                    rank.before_layer(name)
                wrong |= {item[0] for item in work if not self._forward(*item, number, layer)}
            rank.after_forward()
        loaded, failed = [rank.take_loaded_requests() for rank in self.ranks][-1]
        invalid = set().union(*(rank.take_failed_blocks() for rank in self.ranks))
        self.now += self.seconds_per_token * sum(end - start for *_, start, end in work)
        for request in self.requests.values():
            chain = request.tables.get(self.groups.chain.index, {})
            if bad := [position for position, block in chain.items() if block in invalid]:
                request.computed, request.run = min(bad) * BLOCK, request.run + 1
                wrong.discard(request)
        assert not wrong, "a request read wrong KV"

        self._sample(work)
        self.scheduler.step_returned(self.ranks[0].launched().aggregate(self.ranks[1].launched()), invalid)
        for name in loaded:
            request = self.requests[name]
            self.loads_reported.append(name)
            if name in failed or request.state == "aborted":
                self._free(request)
                request.computed = 0
            if request.state == "aborted":
                del self.requests[name]
            request.state = "waiting" if name in failed else "running"

    def _sample(self, work):
        for request, run, _, start, end in work:
            if run == request.run:
                request.hit = start if request.hit is None else request.hit
                if end == len(request.all):
                    request.all.append(int(request.marks(end)[-1]) % 50)
                if len(request.all) == request.length:
                    self.end(request)

    def _forward(self, request, _, tables, start, end, rank, layer):
        is_right = True
        for group in self.groups.all:
            table, size = tables[group.index], group.block_size
            for position in range(group.needed(0, start).start, -(-start // size)):
                expected = self._page(request, group, position, start, rank, layer)
                is_right &= numpy.array_equal(self.memory[rank, layer, table[position]], expected)
            for position in range(start // size, -(-end // size)):
                self.memory[rank, layer, table[position]] = self._page(request, group, position, end, rank, layer)
        return is_right

    def holds_nothing(self):
        pinned = [self.stats(tier).capacity - self.stats(tier).available for tier in (Tier.HOST, Tier.DISK)]
        return pinned == [0, 0] and len(self.free) == len(self.uses)
