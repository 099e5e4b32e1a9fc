import asyncio
import os
import signal
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import kvatlas
import numpy as np
import pytest
from harness import eventually
from kvatlas import Tier

SHAPE = {"blocks": 4, "layers": 3, "block_size": 4, "inner": 8, "device": None}


def make_manager(cache=None, events=None, **tiers):
    worker = kvatlas.Worker(cache or kvatlas.KvCache(**SHAPE), kvatlas.TierOptions(**{"host_blocks": 8} | tiers))
    return kvatlas.BlockManager(worker, block_size=4, events=events, disk_filter=False)


def test_block_lists_and_blocks_are_sequences():
    blocks = make_manager().allocate(Tier.HOST, 3)
    block = blocks[-1]
    for sequence in (blocks, block):
        assert isinstance(sequence, Sequence) and len(sequence) == 3
        assert list(reversed(sequence)) == [sequence[2], sequence[1], sequence[-3]]
        assert list(sequence[1:]) == [sequence[1], sequence[2]]
        assert sequence.index(sequence[1]) == 1 and sequence[2] in sequence
        with pytest.raises(IndexError):
            sequence[3]
        with pytest.raises(TypeError):
            sequence["0"]
    assert [(a.index, b.index) for a in block for b in block] == [(a, b) for a in range(3) for b in range(3)]
    assert len({block.id for block in blocks}) == 3


@pytest.mark.parametrize("tier", [Tier.DEVICE, Tier.HOST])
def test_a_blocking_allocation_waits_without_the_gil_until_blocks_are_dropped(tier):
    manager = make_manager(host_blocks=4)
    held = manager.allocate(tier, 3)
    with pytest.raises(TimeoutError, match="only 1 are not in use"):
        manager.allocate(tier, 2, timeout=0.01)
    with pytest.raises(ValueError, match="tier has 4"):
        manager.allocate(tier, 5)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(manager.allocate, tier, 4)
        assert not waiting.done()
        del held
        assert len(waiting.result()) == 4


def test_an_async_allocation_lets_the_loop_run_and_takes_nothing_if_cancelled():
    async def scenario():
        manager = make_manager()
        held = await manager.allocate_async(Tier.DEVICE, 4)
        cancelled, waiting = (asyncio.create_task(manager.allocate_async(Tier.DEVICE, 4)) for _ in range(2))
        with pytest.raises(TimeoutError):
            await manager.allocate_async(Tier.DEVICE, 1, timeout=0.01)
        cancelled.cancel()
        del held
        assert len(await waiting) == 4
        assert len(await manager.allocate_async(Tier.HOST, 8)) == 8

    asyncio.run(scenario())


def test_registered_blocks_are_matched_announced_and_offloaded():
    index = kvatlas.Index()
    manager = make_manager(events=index.add_source("m", "w", block_size=4))
    hashes = kvatlas.local_hashes(range(12), 4)
    blocks = manager.allocate(Tier.DEVICE, 3)
    for value, block in enumerate(blocks):
        np.from_dlpack(block)[...] = value + 1
    manager.register(blocks[:1], hashes[:1])
    manager.register(blocks[1:], hashes[1:], parent=blocks[0])
    assert manager.drain()

    assert [block.hash for block in blocks] == kvatlas.sequence_hashes(range(12), 4)
    assert [np.unique(np.from_dlpack(block)).tolist() for block in manager.match(hashes, Tier.HOST)] == [[1], [2], [3]]
    assert index.match("m", range(12))[0].device == 12
    assert manager.stats(Tier.HOST).cached == 3 and "kvatlas_" in manager.metrics()
    with pytest.raises(ValueError, match="already registered"):
        manager.register(blocks[:1], hashes[:1])
    with pytest.raises(ValueError, match="another manager"):
        make_manager().register(manager.allocate(Tier.DEVICE, 1), hashes[:1])
    manager.reset()
    assert not manager.match(hashes) and not index.match("m", range(12))


def serve(manager, caches, prompt):
    """Computes what is not cached, and checks what is. Each cache is a rank's array with blocks as its first axis."""
    with manager.open(prompt) as slot:
        slot.match()
        hit = slot.wait()
        assert slot.allocate(len(prompt))
        for i, block in enumerate(slot.block_ids[: len(prompt) // 4]):
            for rank, cache in enumerate(caches):
                values = np.random.default_rng([slot.hashes[i], rank]).random(cache[block].shape).astype(cache.dtype)
                if i * 4 >= hit.tokens:
                    cache[block] = values
                assert (cache[block] == values).all()
        slot.commit(len(prompt))
    assert manager.drain()
    return hit.device_blocks, hit.host_blocks, hit.disk_blocks


def test_an_engines_own_strided_tensors_come_back_from_host_memory_and_after_a_restart_from_disk(tmp_path):
    for expected in ([(0, 0, 0), (0, 0, 0), (0, 3, 0)], [(0, 0, 3), (0, 0, 3)]):
        memory = np.zeros((2, 3, 4, 4, 8), np.float32)  # keys and values, layers, blocks, tokens, channels
        cache = kvatlas.KvCache.from_tensors([memory[:, layer] for layer in range(3)], blocks=4, block_axis=1)
        with make_manager(cache, disk_blocks=16, disk_dir=str(tmp_path), model="m") as manager:
            prompts = [range(13), range(100, 113), range(13)][: len(expected)]
            assert [serve(manager, [np.moveaxis(memory, 2, 0)], prompt) for prompt in prompts] == expected


def lent(dtype="float16", blocks=4, order=(0, 1, 2)):
    shape = (blocks, 4, 4)
    return kvatlas.KvCache.from_tensors([np.zeros(shape, dtype).transpose(order)], blocks=blocks)


@pytest.mark.parametrize(
    ("first", "second", "restored"),
    [
        (lambda: kvatlas.KvCache(**SHAPE), lambda: kvatlas.KvCache(**SHAPE | {"blocks": 9}), 3),
        (lambda: kvatlas.KvCache(**SHAPE), lambda: kvatlas.KvCache(**SHAPE, dtype="bfloat16"), 0),
        (lambda: kvatlas.KvCache(**SHAPE), lambda: kvatlas.KvCache(**SHAPE | {"outer": 1, "inner": 16}), 0),
        (lent, lambda: lent(blocks=9), 3),
        (lent, lambda: lent("int16"), 0),
        (lent, lambda: lent(order=(0, 2, 1)), 0),
    ],
)
def test_the_disk_is_tied_to_the_caches_type_and_axes_but_not_its_size(tmp_path, first, second, restored):
    disk = {"disk_blocks": 16, "disk_dir": tmp_path, "model": "m"}
    with make_manager(first(), **disk) as manager:
        serve(manager, [], range(13))
    with make_manager(second(), **disk) as manager:
        assert manager.stats(Tier.DISK).cached == restored


def test_a_worker_serves_one_manager_at_a_time():
    worker = kvatlas.Worker(kvatlas.KvCache(**SHAPE))
    with kvatlas.BlockManager(worker, block_size=4), pytest.raises(ValueError, match="another block manager"):
        kvatlas.BlockManager(worker, block_size=4)
    with pytest.raises(ValueError, match="that of the KvCache is 4"):
        kvatlas.BlockManager(worker, block_size=8)
    assert len(kvatlas.BlockManager(worker, block_size=4).allocate(Tier.DEVICE, 4)) == 4


def test_hits_and_statistics_print_their_fields():
    manager = make_manager()
    assert repr(manager.open(range(9)).match()) == "CacheHit(device_blocks=0, host_blocks=0, disk_blocks=0, tokens=0)"
    assert repr(manager.stats(Tier.HOST)).startswith("TierStats(capacity=8, free=8, ")


def test_hashes_may_be_numpy_integers():
    hashes = np.array(kvatlas.local_hashes(range(8), 4), np.uint64)
    manager = make_manager()
    manager.register(manager.allocate(Tier.DEVICE, 2), hashes)
    assert len(manager.match(hashes.view(np.int64))) == 2
    index = kvatlas.Index()
    source = index.add_source("m", "w", block_size=4)
    names = np.array(source.stored_tokens(range(4)), np.uint64)
    source.stored_tokens(range(4, 8), parent=names[-1])
    assert index.match("m", range(8))[0].device == 8


def test_a_leader_moves_every_ranks_shard(tmp_path):
    address = f"ipc://{tmp_path}/leader"
    caches = [kvatlas.KvCache(**SHAPE) for _ in range(2)]
    options = kvatlas.TierOptions(host_blocks=8)
    workers = [kvatlas.Worker(cache, options, rank=rank, ranks=2, leader=address) for rank, cache in enumerate(caches)]
    with kvatlas.Leader(address, ranks=2) as leader, kvatlas.BlockManager(leader, block_size=4) as manager:
        arrays = [np.from_dlpack(cache) for cache in caches]
        hits = [serve(manager, arrays, prompt) for prompt in (range(13), range(100, 113), range(13))]
        assert hits == [(0, 0, 0), (0, 0, 0), (0, 3, 0)]
        with pytest.raises(ValueError, match="no memory for the host tier"):
            manager.allocate(Tier.HOST, 1)
    for worker in workers:
        worker.close()


def test_ctrl_c_ends_a_leaders_wait_and_frees_its_address(tmp_path):
    socket = tmp_path / "leader"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=lambda: (eventually(socket.exists), signal.raise_signal(signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        kvatlas.Leader(f"ipc://{socket}", ranks=1, start_timeout=86400)
    with pytest.raises(RuntimeError, match="did not reach the leader"):
        kvatlas.Leader(f"ipc://{socket}", ranks=1, start_timeout=0.01)


def test_a_wait_for_a_frozen_ranks_transfers_ends_at_its_timeout_or_with_ctrl_c(stage, python_env):
    address = f"ipc://{stage.folder}/leader"
    worker = f"Worker(KvCache(**{SHAPE}), TierOptions(host_blocks=8), leader={address!r})"
    program = f"import signal; from kvatlas import *; worker = {worker}; signal.pause()"
    rank = stage.start(sys.executable, "-c", program, env=python_env)
    with kvatlas.Leader(address, ranks=1, timeout=90) as leader, kvatlas.BlockManager(leader, block_size=4) as manager:
        rank.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, rank.child.pid, os.WSTOPPED)
        with manager.open(range(5)) as slot:
            assert slot.allocate(5)
            slot.commit(5)
        assert not manager.drain(0.25)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.25, signal.raise_signal, [signal.SIGINT]).start()
            manager.drain(86400)
        assert not manager.drain(0)

        rank.signal(signal.SIGCONT)
        assert manager.drain() and manager.stats(Tier.HOST).cached == 1


def test_a_manager_tells_its_publisher_the_capacities_and_keeps_it_alive(stage):
    nats = stage.nats()
    index = kvatlas.Index(nats.url)
    with kvatlas.Publisher(nats.url, model="m", worker="w", block_size=4) as publisher:
        manager = make_manager(events=publisher)
    serve(manager, [], range(9))
    eventually(lambda: [match.device for match in index.match("m", range(9))] == [8])
    manager.close()
    eventually(lambda: not index.match("m", range(9)))


def test_lent_tensors_are_kept_until_the_worker_is_done_with_them():
    tensor = np.zeros((4, 64), np.uint8)
    before = sys.getrefcount(tensor)
    manager = make_manager(kvatlas.KvCache.from_tensors([tensor], blocks=4))
    assert sys.getrefcount(tensor) > before
    del manager
    assert sys.getrefcount(tensor) == before


def test_threads_that_share_a_slot_or_close_it_do_no_harm():
    slot = make_manager().open([])

    def append():
        for _ in range(2000):
            slot.append([1])

    threads = [threading.Thread(target=append) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert slot.token_count == 8000
    slot.close()
    with pytest.raises(ValueError, match="closed"):
        slot.match()


def test_every_failure_is_an_exception_with_the_reason(tmp_path):
    read_only = np.zeros((4, 8))
    read_only.flags.writeable = False
    lend = kvatlas.KvCache.from_tensors
    for error, text, action in [
        (ValueError, "dtype must be one of", lambda: kvatlas.KvCache(**SHAPE, dtype="float3")),
        (ValueError, "layers must be from 1", lambda: kvatlas.KvCache(**SHAPE | {"layers": -1})),
        (RuntimeError, "cannot allocate", lambda: kvatlas.KvCache(**SHAPE | {"blocks": 2**31, "inner": 2**16})),
        (ValueError, "not a multiple of the 3 blocks", lambda: lend([np.zeros((4, 8))], blocks=3)),
        (ValueError, "negative stride", lambda: lend([np.zeros((4, 8))[::-1]], blocks=4)),
        (ValueError, "at least 1 region", lambda: lend([], blocks=4)),
        (TypeError, "layer 0 is not a writable tensor", lambda: lend([read_only], blocks=4)),
        (TypeError, "layer 0 is not a writable tensor", lambda: lend([None], blocks=4)),
        (TypeError, "takes a KvCache, not ndarray", lambda: kvatlas.Worker(read_only)),
        (TypeError, "a Worker or a Leader", lambda: kvatlas.BlockManager(kvatlas.KvCache(**SHAPE), block_size=4)),
        (TypeError, "kvatlas.Tier, not 'host'", lambda: make_manager().allocate("host", 1)),
        (ValueError, "(?i)disk", lambda: make_manager(disk_blocks=4)),
        (
            ValueError,
            "that of `events` is 8",
            lambda: make_manager(events=kvatlas.Index().add_source("m", "w", block_size=8)),
        ),
        (RuntimeError, "rank", lambda: kvatlas.Leader(f"ipc://{tmp_path}/leader", ranks=1, start_timeout=0.01)),
    ]:
        with pytest.raises(error, match=text):
            action()
