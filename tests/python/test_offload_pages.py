"""The tiers as a store of pages that are named by digests, which is how SGLang uses them."""

import hashlib
import logging
import uuid

import numpy
import pytest
from fake_engine import FakeEngine, Watched, removed, stored
from harness import eventually
from kvatlas import KvCache
from kvatlas._offload.groups import CacheGroup, CacheGroups
from kvatlas._offload.pages import Page, PageStore
from kvatlas._offload.placement import Placement
from kvatlas._offload.rank import Rank
from kvatlas._offload.settings import Settings
from kvatlas._offload.tiers import Tiers

SIZE, PLACES, PAGE_BYTES = 4, 32, 4096
TOKENS = list(range(6 * SIZE))


def pages_of(tokens, seed=b""):
    key, pages = seed, []
    for place in range(len(tokens) // SIZE):
        own = tokens[place * SIZE : (place + 1) * SIZE]
        key = hashlib.sha256(key + repr(own).encode()).digest()
        pages.append(Page(key, own, place))
    return pages


def content(page):
    return numpy.frombuffer(page.key * (PAGE_BYTES // 32), numpy.uint8)


class Engine:
    def __init__(self, **settings):
        self.memory = numpy.zeros((PLACES, PAGE_BYTES), numpy.uint8)
        placement = Placement(Settings(disk_filter=False, worker="w", **settings), uuid.uuid4().hex)
        cache = KvCache.from_tensors([self.memory], blocks=PLACES)
        self.rank = Rank(placement, 0, cache, {}, model="m", revision="", kv_format="")
        self.tiers = Tiers(placement, CacheGroups([CacheGroup(0, "full", SIZE)]), model="m", log=logging.getLogger())
        self.pages = PageStore(self.tiers)

    def close(self):
        self.tiers.close()
        self.rank.worker.close()

    def store(self, pages, after=None):
        for page in pages:
            self.memory[page.place] = content(page)
        held = self.pages.store(after and after.key, pages, None, None)
        self.memory[:] = 0
        return held

    def load(self, pages):
        places = [PLACES - 1 - page.place for page in pages]
        count = self.pages.load([page.key for page in pages], places)
        assert all(
            (self.memory[place] == content(page)).all() for page, place in zip(pages[:count], places, strict=False)
        )
        return count


@pytest.fixture(params=[0, 3], ids=["disk", "host-and-disk"])
def start(request, tmp_path):
    """Starts an engine in place of the last, on the same disk."""
    running = []

    def start(**settings):
        if running:
            running.pop().close()
        running.append(
            Engine(host_cache_blocks=request.param, disk_cache_blocks=16, disk_dir=str(tmp_path), **settings)
        )
        return running[0]

    yield start
    running.pop().close()


def test_pages_are_found_from_the_middle_of_a_prompt_and_after_a_restart(start):
    engine, pages = start(), pages_of(TOKENS)
    assert engine.store(pages[4:], after=pages[3]) == 0
    assert (engine.store(pages[:2]), engine.store(pages[2:5], after=pages[1])) == (2, 3)
    for each in (engine, None):
        each = each or start()
        assert [each.load(part) for part in (pages, pages[3:], pages[5:], pages[::2], [])] == [5, 2, 0, 1, 0]


def test_equal_tokens_under_other_keys_never_share_a_page(start):
    engine, mine, theirs = start(), pages_of(TOKENS), pages_of(TOKENS, b"another tenant")
    assert (engine.store(mine), engine.load(theirs)) == (6, 0)
    assert (engine.store(theirs[:3]), engine.store(theirs[3:], after=theirs[2])) == (3, 3)
    assert (engine.load(mine), engine.load(theirs)) == (6, 6)


def test_an_evicted_or_damaged_page_ends_a_hit(start, tmp_path):
    engine, prompts = start(), [pages_of([first, *TOKENS]) for first in range(3)]
    assert [engine.store(pages) for pages in prompts] == [6, 6, 6]
    assert [engine.pages.count([page.key for page in pages]) for pages in prompts] == [4, 6, 6]
    engine = start()
    with (tmp_path / "dp-0/rank-0.blocks").open("r+b") as blocks:
        blocks.seek(blocks.read().index(content(prompts[1][2]).tobytes()))
        blocks.write(b"damage")
    assert engine.load(prompts[1]) == engine.pages.count([page.key for page in prompts[1]]) == 2


def test_the_engines_own_tiers_and_ours_reach_the_router_as_one_worker(start, stage):
    broker, own = stage.nats(), FakeEngine()
    worker, engine = Watched(stage.serve("--nats", broker.url)), start(nats=broker.url)
    engine.tiers.offloader.watch_engine("sglang", own.endpoint, False, own.replay_endpoint)
    in_host = stored([1, 2, 3, 4], TOKENS[:16], medium="CPU_PINNED")
    own.await_subscriber().send(stored([1], TOKENS[:4]), stored([1, 2], TOKENS[:8]), in_host)
    engine.store(pages_of(TOKENS))
    eventually(lambda: worker.tiers(TOKENS) == (8, 16, 24) and worker.status()["state"] == "exact")
    own.send(removed(2, 1))
    eventually(lambda: worker.tiers(TOKENS) == (0, 16, 24))
    own.send({"type": "AllBlocksCleared"})
    eventually(lambda: worker.tiers(TOKENS) == (0, engine.tiers.host_blocks * SIZE, 24))
    own.stop()
