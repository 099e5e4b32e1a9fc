"""The disk tier on file systems that are really full or really lack direct I/O, mounted in a namespace of their own."""

import json
import os
import subprocess
import sys

import pytest

ENGINE = """
import json, sys
import numpy
from kvatlas import BlockManager, KvCache, Tier, TierOptions, Worker

cache = KvCache(blocks=9, layers=1, block_size=4, inner=256, dtype="float32", device=None)
tiers = TierOptions(disk_blocks=64, disk_dir=sys.argv[1], model="m")
manager = BlockManager(Worker(cache, tiers), block_size=4, disk_filter=False)
blocks = numpy.from_dlpack(cache)

def serve(first):
    slot = manager.open(list(range(first, first + 33)))
    slot.match()
    hit = slot.wait().tokens // 4
    assert slot.allocate(33)
    for number, block in enumerate(slot.block_ids[:8]):
        assert number >= hit or (blocks[block] == first + number).all()
        blocks[block] = first + number
    slot.commit(33)
    assert manager.drain(60)
    slot.close()
    return hit

hits = [serve(first) for first in (100, 200, 300, 100)]
print(json.dumps({"hits": hits, "failed": manager.stats(Tier.DISK).failed}))
"""


def run_on(mount, folder, env):
    def inside(*command):
        script = f'mount {mount} none "$0" && exec "$@"'
        line = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder, *command]
        return subprocess.run(line, env=os.environ | env, capture_output=True, text=True)

    if inside("true").returncode:
        pytest.skip("this machine does not let users mount file systems")
    result = inside(sys.executable, "-c", ENGINE, folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_without_direct_io_the_page_cache_serves(tmp_path, python_env):
    outcome, log = run_on("-t ramfs", tmp_path, python_env)
    assert outcome == {"hits": [0, 0, 0, 8], "failed": 0}
    assert "has no direct I/O" in log


def test_a_full_disk_still_serves_what_it_holds(tmp_path, python_env):
    outcome, log = run_on("-t tmpfs -o size=100k", tmp_path, python_env)
    assert outcome["hits"] == [0, 0, 0, 8] and outcome["failed"] > 0
    assert "No space left on device" in log
