"""The objects in a process that forks or is interrupted."""

import os
import signal
import subprocess
import sys
import threading

import kvatlas
import pytest
from harness import eventually, free_port
from kvatlas import Tier

SHAPE = {"blocks": 4, "layers": 3, "block_size": 4, "inner": 8, "device": None}

# Makes one of every object, and keeps a thread busy with them so that forks happen while their locks are held.
EVERYTHING = f"""
import os, sys, threading, numpy, kvatlas
from kvatlas import *

nats, folder = sys.argv[1:]
publisher = Publisher(nats, model="m", worker="w", block_size=4)
index = Index(nats)
source = index.add_source("m", "local", block_size=4)
tiers = TierOptions(host_blocks=8, disk_blocks=8, disk_dir=folder + "/kv", model="m")
worker = Worker(KvCache(**{SHAPE}), tiers)
manager = BlockManager(worker, block_size=4, events=publisher, disk_filter=False)
rank = Worker(KvCache(**{SHAPE}), TierOptions(host_blocks=8), leader=f"ipc://{{folder}}/leader")
leader = Leader(f"ipc://{{folder}}/leader", ranks=1)
slot = manager.open(range(5))
assert slot.allocate(5)
slot.commit(5)
blocks = manager.allocate(Tier.HOST, 1)
tensor = numpy.from_dlpack(blocks[0])
assert manager.drain() and publisher.flush(60)

def keep_busy():
    while True:
        with manager.open(range(5)) as busy:
            busy.match()
        index.match("m", range(5))

threading.Thread(target=keep_busy, daemon=True).start()

def in_child(action):
    if (child := os.fork()) == 0:
        action()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def command(stage, nats, program):
    return [sys.executable, "-W", "ignore", "-c", EVERYTHING + program, nats.url, str(stage.folder)]


def run(stage, env, program):
    result = subprocess.run(
        command(stage, stage.nats(), program), env=os.environ | env, capture_output=True, timeout=150
    )
    assert result.returncode == 0, result.stderr.decode()


def test_a_forked_child_exits_and_leaves_its_parents_objects_working(stage, python_env):
    program = """
def close_all():
    for each in (slot, manager, worker, rank, leader, index, publisher):
        each.close()

for action in [lambda: None] * 5 + [close_all] * 5:
    in_child(action)
publisher.stored_tokens(range(100, 104))
while [match.worker for match in index.match("m", range(100, 104))] != ["w"]:
    assert publisher.flush(60)
assert os.path.exists(folder + "/leader")
try:
    Worker(KvCache(blocks=1, layers=1, block_size=4, inner=8, device=None), tiers)
    sys.exit("a child has released its parent's lock")
except RuntimeError as error:
    assert "another engine is using it" in str(error)
"""
    run(stage, python_env, program)


def test_a_child_is_refused_what_needs_its_parents_threads_and_can_make_its_own(stage, python_env):
    program = """
def use():
    calls = [publisher.flush, lambda: index.match("m", []), lambda: manager.open([1]), slot.wait]
    for call in [*calls, lambda: BlockManager(rank, block_size=4), lambda: BlockManager(leader, block_size=4)]:
        try:
            call()
            sys.exit("a child could use its parent's object")
        except RuntimeError as error:
            assert "forked" in str(error)
    with Publisher(nats, model="m", worker="child", block_size=4) as own, Index(nats) as own_index:
        own.stored_tokens(range(200, 204))
        while not own_index.match("m", range(200, 204)):
            assert own.flush(60)
    local_source.stored_tokens(range(4))
    assert local.match("m", range(4))[0].device == 4

local = Index()
local_source = local.add_source("m", "w", block_size=4)
in_child(use)
"""
    run(stage, python_env, program)


def test_a_child_that_outlives_its_parent_does_not_keep_the_disk_tiers_lock(stage, python_env):
    program = """
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
"""
    line, pipes = command(stage, stage.nats(), program), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(line, env=os.environ | python_env, **pipes) as parent:
        assert parent.stdout.readline() == b"forked\n"
        parent.kill()
        parent.wait()
        tiers = kvatlas.TierOptions(disk_blocks=8, disk_dir=stage.folder / "kv", model="m")
        with kvatlas.BlockManager(kvatlas.Worker(kvatlas.KvCache(**SHAPE), tiers), block_size=4) as manager:
            assert manager.stats(Tier.DISK).cached == 1


def interrupt(call):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.25, signal.raise_signal, [signal.SIGINT]).start()
        call()


def test_ctrl_c_ends_a_flush_whether_the_broker_is_absent_or_frozen(stage):
    with kvatlas.Publisher(f"nats://127.0.0.1:{free_port()}", model="m", block_size=4) as publisher:
        interrupt(lambda: publisher.flush(86400))
    nats = stage.nats()
    with kvatlas.Publisher(nats.url, model="m", block_size=4) as publisher:
        assert publisher.flush(60)
        nats.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, nats.child.pid, os.WSTOPPED)
        interrupt(lambda: publisher.flush(86400))
        nats.signal(signal.SIGCONT)
        assert publisher.flush(60)


def test_ctrl_c_ends_every_call_that_waits_for_a_slots_loads(stage, python_env):
    address = f"ipc://{stage.folder}/leader"
    worker = f"Worker(KvCache(**{SHAPE}), TierOptions(host_blocks=8), leader={address!r})"
    rank = stage.start(
        sys.executable, "-c", f"import signal; from kvatlas import *; w = {worker}; signal.pause()", env=python_env
    )
    with kvatlas.Leader(address, ranks=1, timeout=600) as leader, kvatlas.BlockManager(leader, block_size=4) as manager:
        for prompt in (range(13), range(100, 113)):
            with manager.open(prompt) as slot:
                assert slot.allocate(13)
                slot.commit(13)
            assert manager.drain()
        rank.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, rank.child.pid, os.WSTOPPED)
        with manager.open(range(13)) as slot:
            try:
                assert slot.match().host_blocks == 3
                for call in (slot.wait, lambda: slot.allocate(13), lambda: slot.commit(12)):
                    interrupt(call)
                    assert slot.loading
            finally:
                rank.signal(signal.SIGCONT)
            eventually(lambda: not slot.loading)
            assert slot.wait().tokens == 12
