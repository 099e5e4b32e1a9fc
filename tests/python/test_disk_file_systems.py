"""The disk tier on file systems that are really full or really lack direct I/O, mounted in a namespace of their own."""

import json
import os
import subprocess
import sys

import pytest

ENGINE = """
import json, shutil, sys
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
free_bytes = shutil.disk_usage(sys.argv[1]).free
print(json.dumps({"hits": hits, "failed": manager.stats(Tier.DISK).failed, "free_bytes": free_bytes}))
"""


def run_on(mount, folder, env, script='exec "$@"'):
    """`script` runs with the folder as $0, and with the engine's command as its arguments."""

    def inside(*command):
        mounted = f'mount {mount} none "$0" && {script}'
        line = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, folder, *command]
        return subprocess.run(line, env=os.environ | env, capture_output=True, text=True)

    if inside("true").returncode:
        pytest.skip("this machine does not let users mount file systems")
    result = inside(sys.executable, "-c", ENGINE, folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


def test_without_direct_io_the_page_cache_serves(tmp_path, python_env):
    outcome, log = run_on("-t ramfs", tmp_path, python_env)
    assert (outcome["hits"], outcome["failed"]) == ([0, 0, 0, 8], 0)
    assert "has no direct I/O" in log and "larger than its disk" not in log


def test_a_tier_that_is_larger_than_its_disk_warns_stops_short_of_filling_it_and_keeps_its_blocks(tmp_path, python_env):
    outcome, log = run_on("-t tmpfs -o size=160k", tmp_path, python_env)
    assert outcome["hits"] == [0, 0, 0, 8] and outcome["failed"] > 0
    assert 4096 <= outcome["free_bytes"] < 4 * 8192
    assert "larger than its disk: it is set to 0.0005243 GB" in log and "stopped growing" in log
    assert "No space left on device" not in log


def test_a_restart_on_a_disk_that_others_have_filled_serves_what_the_tier_holds(tmp_path, python_env):
    script = '"$@" && { cat /dev/zero >"$0/filler" 2>/dev/null; exec "$@"; }'
    outcome, log = run_on("-t tmpfs -o size=1m", tmp_path, python_env, script)
    assert (outcome["hits"], outcome["failed"], outcome["free_bytes"]) == ([8, 8, 8, 8], 0, 0)
    assert log.count("larger than its disk") == 1
