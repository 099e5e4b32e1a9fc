"""A restarted relay, and a new replica, know blocks that have left the engine's replay buffer."""

import pytest
from fake_engine import A, B, C, D, Watched, local_endpoint, removed, start_relay, stored
from harness import eventually, kvatlas


def bury_a_root(engine):
    """Stores A twice, and B under a salt, and then enough to push them out of a buffer of four."""
    # A first replay that came later would find that the small buffer had lost its start.
    eventually(lambda: engine.requests or not engine.replay_endpoint)
    engine.await_subscriber().send(stored([1], A), stored([1], A), stored([2], B, extra_keys=[["s"]]))
    for name in range(10, 16):
        engine.send(stored([name], [name] * 4))


def check_that_the_root_is_known(worker, engine, state):
    engine.send(stored([3], C, parent=1), stored([4], D, parent=2), removed(1))
    worker.until(A + C, 8, state)
    assert worker.score(B + D, cache_salt="s") == 8


class Relayed(Watched):
    def __init__(self, stage, engine):
        broker = stage.nats()
        super().__init__(stage.serve("--nats", broker.url))
        self.relay, self.engine = start_relay(stage, broker, engine), engine
        bury_a_root(engine)
        self.until([15] * 4, 4, "exact")

    def checkpoint(self):
        return next((self.relay.log_path.parent / "state").rglob("*.checkpoint"), None)

    def stop(self):
        assert self.relay.stop() == 0
        eventually(lambda: not self.status())

    def start(self):
        self.relay.start()
        self.engine.await_subscriber()


def test_a_restarted_relay_rebuilds_from_its_checkpoint_and_the_replay(stage, engines):
    engine = engines(buffer_steps=4)
    worker = Relayed(stage, engine)
    worker.stop()
    engine.send(removed(15))
    worker.start()
    worker.until(A, 4, "exact")
    assert worker.score([15] * 4) == 0
    check_that_the_root_is_known(worker, engine, "exact")


def test_a_killed_relay_finds_a_recent_checkpoint(stage, engines):
    engine = engines(buffer_steps=4)
    worker = Relayed(stage, engine)
    last_name = (15).to_bytes(8, "little")
    eventually(lambda: worker.checkpoint() and last_name in worker.checkpoint().read_bytes())
    worker.relay.kill()
    worker.start()
    check_that_the_root_is_known(worker, engine, "exact")


@pytest.mark.parametrize(("batches", "state"), [(2, "exact"), (7, "partial"), (9, "partial"), (30, "partial")])
def test_a_checkpoint_of_an_earlier_run_of_the_engine_is_dropped(stage, engines, batches, state):
    engine = engines(buffer_steps=4)
    worker = Relayed(stage, engine)
    worker.stop()
    engine.stop()
    engine.start()
    for _ in range(batches):
        engine.send(stored([5], D))
    worker.start()
    worker.until(D, 4, state)
    assert worker.score(A) == 0


def test_without_a_replay_socket_a_checkpoint_waits_for_the_next_batch_and_is_partial(stage, engines):
    engine = engines(replay=False)
    worker = Relayed(stage, engine)
    worker.stop()
    worker.start()
    worker.until(A, 0, "partial")
    check_that_the_root_is_known(worker, engine, "partial")


def test_a_damaged_checkpoint_is_named_and_left_out(stage, engines):
    engine = engines(buffer_steps=4)
    worker = Relayed(stage, engine)
    worker.stop()
    worker.checkpoint().write_bytes(worker.checkpoint().read_bytes()[:-9])
    worker.start()
    worker.until([15] * 4, 4, "partial")
    assert worker.score(A) == 0 and "checksum is wrong" in worker.relay.log


def test_the_relay_refuses_bad_flags_and_a_file_that_is_no_checkpoint(stage, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    command = ["relay", "--nats", stage.nats().url, "--worker", "w", "--model", "m", "--endpoint"]
    for flags, message in [
        ([local_endpoint(), "--checkpoint", notes], "is not a checkpoint"),
        ([local_endpoint(), "--checkpoint", tmp_path], "is not a regular file"),
        ([local_endpoint(), "--url", "127.0.0.1:8000"], "http://"),
        (["localhost:5557"], "tcp://HOST:PORT"),
        ([local_endpoint(), "--engine", "other"], "sglang"),
    ]:
        result = kvatlas(*command, *flags)
        assert result.returncode == 2 and message in result.stderr
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("replay", [True, False])
def test_a_new_replica_starts_from_a_sibling(stage, engines, replay):
    engine = engines(buffer_steps=4, replay=replay)
    old = Watched(stage.serve()).register(engine)
    bury_a_root(engine)
    old.until([15] * 4, 4, "exact")
    new = Watched(stage.serve("--peers", old.service.url)).register(engine)
    engine.await_subscriber()
    new.until(A, 4, "exact" if replay else "partial")
    check_that_the_root_is_known(new, engine, "exact")


def test_a_sibling_that_missed_a_restart_is_not_believed(stage, engines):
    engine, restarted = engines(buffer_steps=4), engines(buffer_steps=4)
    old = Watched(stage.serve()).register(engine)
    bury_a_root(engine)
    old.until([15] * 4, 4, "exact")
    for _ in range(8):
        restarted.send(stored([5], D))
    new = Watched(stage.serve("--peers", old.service.url)).register(restarted)
    new.until(D, 4, "partial")
    assert (new.score(A), new.status()["restarts"]) == (0, 1)
