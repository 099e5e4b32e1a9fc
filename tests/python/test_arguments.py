"""An argument of the wrong type raises TypeError or ValueError, whichever call it is given to."""

import kvatlas
import pytest
from harness import free_port
from kvatlas import Tier

SHAPE = {"blocks": 4, "layers": 3, "block_size": 4, "inner": 8, "device": None}


def calls():
    """Each call with keyword arguments that it accepts."""
    cache = kvatlas.KvCache(**SHAPE)
    worker = kvatlas.Worker(cache, kvatlas.TierOptions(host_blocks=64))
    manager = kvatlas.BlockManager(worker, block_size=4)
    parent = manager.allocate(Tier.HOST, 1)
    manager.register(parent, [1])
    index, slot = kvatlas.Index(), manager.open(range(5))
    publisher = kvatlas.Publisher(f"nats://127.0.0.1:{free_port()}", model="m", block_size=4)
    ranks = {"rank": 0, "ranks": 1, "leader": "", "group": ""}
    return [
        (kvatlas.KvCache, SHAPE | {"outer": 2, "dtype": "float16"}),
        (kvatlas.KvCache.from_tensors, {"layers": [cache], "blocks": 4, "block_axis": 0}),
        (kvatlas.Worker, {"cache": cache, "tiers": kvatlas.TierOptions()} | ranks),
        (worker.set_compute_stream, {"stream": 1}),
        (kvatlas.BlockManager, {"tiers": kvatlas.Worker(cache), "block_size": 4, "events": publisher}),
        (manager.open, {"prompt": [1], "lora_name": "a", "cache_salt": "s", "priority": 0}),
        (manager.allocate, {"tier": Tier.HOST, "count": 1, "timeout": 1}),
        (manager.register, {"blocks": manager.allocate(Tier.HOST, 1), "local_hashes": [2], "parent": parent[0]}),
        (manager.match, {"local_hashes": [1], "tier": Tier.HOST}),
        (manager.drain, {"timeout": 60}),
        (manager.stats, {"tier": Tier.HOST}),
        (slot.allocate, {"tokens": 5}),
        (slot.append, {"tokens": [1]}),
        (publisher.stored, {"names": [1], "local_hashes": [1], "parent": 2, "tier": Tier.HOST}),
        (publisher.stored_resume_point, {"name": 1}),
        (publisher.set_rates, {"prefill": 1, "host": 1, "disk": 1}),
        (index.match, {"model": "m", "tokens": [1]}),
        (kvatlas.local_hashes, {"tokens": [1], "block_size": 4}),
    ]


def test_every_argument_of_a_wrong_type_is_refused_and_changes_nothing():
    for call, arguments in calls():
        for name in arguments:
            for wrong in (object(), [object()], [None], {"a": 1.5}):
                with pytest.raises((TypeError, ValueError)):
                    call(**arguments | {name: wrong})
                    pytest.fail(f"{call} took {wrong} as {name}")
        call(**arguments)


def test_register_names_what_it_was_given_in_place_of_blocks():
    manager = kvatlas.BlockManager(kvatlas.Worker(kvatlas.KvCache(**SHAPE)), block_size=4)
    blocks = manager.allocate(Tier.DEVICE, 2)
    for arguments, message in [
        (([0, 1], [1, 2]), "not int"),
        (([blocks[0], None], [1, 2]), "not NoneType"),
        ((blocks[0], [1, 2, 3]), "not one Block"),
        ((blocks, [1, 2], 0), "not int"),
        ((blocks, [1, 2], blocks), "not BlockList"),
        ((blocks, [1, 2.5]), "float"),
    ]:
        with pytest.raises(TypeError, match=message):
            manager.register(*arguments)
    assert [block.hash for block in blocks] == [None, None]
