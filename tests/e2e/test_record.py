"""`kvatlas record` on live publishers and engines, judged by what `replay` makes of its logs."""

import json
import signal
import stat

import pytest
from fake_engine import A, B, C, D, local_endpoint, removed, stored
from harness import KVATLAS, eventually, free_port, kvatlas
from service_api import complete


def record(stage, *flags, out="kv.jsonl"):
    recorder = stage.start(KVATLAS, "record", *flags, "--out", stage.folder / out)
    eventually(lambda: "recording to" in recorder.log)
    return recorder, stage.folder / out


def scores(tokens, *arguments):
    """None while the log has no worker of model "m"."""
    result = kvatlas("replay", *arguments, "--query", "-", stdin=json.dumps({"model_name": "m", "token_ids": tokens}))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout).get("scores")


def workers(*logs):
    result = kvatlas("replay", *logs, "--json")
    assert result.returncode == 0, result.stderr
    return {worker["worker_id"]: worker for worker in json.loads(result.stdout)["workers"]}


@pytest.fixture
def fleet(stage):
    """A broker, and a worker that holds A and B."""
    broker = stage.nats()
    engine = stage.mock_engine("w", "--nats", broker.url, "--block-size", 4, "--no-delay")
    complete(engine, A + B + [0])
    return broker, engine


@pytest.mark.parametrize("name", ["kv.jsonl", "kv.jsonl.gz", "kv.jsonl.zst"])
def test_a_late_recorder_starts_from_the_state_and_its_log_survives_a_kill(stage, fleet, name):
    broker, engine = fleet
    recorder, log = record(stage, "--nats", broker.url, out=name)
    eventually(lambda: scores(A + B + C, log) == {"w": {"0": 8}})
    complete(engine, A + B + C + [0])
    eventually(lambda: scores(A + B + C, log) == {"w": {"0": 12}})
    recorder.kill()
    assert (workers(log)["w"]["blocks"]["gpu"], workers(log)["w"]["stored_blocks"]) == (3, 1)
    assert log.read_bytes().startswith(b"{") == (name == "kv.jsonl")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_recording_that_is_stopped_at_once_still_holds_the_state(stage, fleet, stop):
    recorder, log = record(stage, "--nats", fleet[0].url)
    recorder.signal(stop)
    assert recorder.child.wait(60) == 0
    assert scores(A + B, log) == {"w": {"0": 8}}


def test_a_recorder_stops_with_a_whole_log_though_its_engine_never_pauses(stage, engines):
    engine = engines(replay=False)
    recorder, log = record(stage, "--endpoint", engine.endpoint, "--model", "m")
    engine.await_subscriber().send(stored([1], A))
    eventually(lambda: scores(A, log))
    recorder.signal(signal.SIGTERM)

    def has_ended():
        engine.send(stored([2], B, 1), removed(2))
        return recorder.child.poll() is not None

    eventually(has_ended)
    assert recorder.child.returncode == 0 and scores(A + B, log) == {"0": {"0": 4}}


def test_a_broker_that_never_answers_is_a_failure(tmp_path):
    result = kvatlas(
        "record", "--nats", f"nats://127.0.0.1:{free_port()}", "--out", tmp_path / "kv", "--duration", "1ms"
    )
    assert result.returncode == 1 and "the broker does not answer" in result.stderr


def test_a_recording_can_be_piped(fleet):
    recording = kvatlas("record", "--nats", fleet[0].url, "--out", "-", "--duration", "1ms")
    assert json.loads(kvatlas("replay", "-", "--json", stdin=recording.stdout).stdout)["workers"][0]["peak_blocks"] == 2


def test_a_worker_that_says_goodbye_has_left(stage, fleet):
    broker, engine = fleet
    _, log = record(stage, "--nats", broker.url)
    eventually(lambda: scores(A, log))
    engine.stop()
    eventually(lambda: workers(log)["w"]["left"])


def test_each_rotated_file_can_be_replayed_alone_and_old_ones_are_deleted(stage, engines):
    engine = engines(replay=False)
    flags = ["--endpoint", engine.endpoint, "--model", "m", "--rotate-bytes", 1, "--keep", 2]
    recorder, log = record(stage, *flags, out="kv.jsonl.gz")
    engine.await_subscriber()
    for events in [stored([1], A)], [stored([1, 2], A + B)], [stored([3], C, 2)], [removed(1)]:
        engine.send(*events)
    eventually(lambda: recorder.log.count("aside") >= 6)
    assert recorder.stop() == 0
    files = sorted(stage.folder.glob("kv*"))
    assert len(files) == 3 and files[-1] == log
    for logs in [*([file] for file in files), files, files[::-1]]:
        assert scores(A + B + C, *logs) == {"0": {"0": 12}}


def test_an_existing_log_is_kept(stage, tmp_path):
    log = tmp_path / "kv.jsonl"
    log.write_text("earlier\n")
    flags = ["record", "--endpoint", local_endpoint(), "--bind", "--out", log, "--duration", "1ms"]
    refused = kvatlas(*flags)
    assert refused.returncode == 1 and "--resume" in refused.stderr and log.read_text() == "earlier\n"
    assert kvatlas(*flags, "--resume").returncode == 0
    assert (tmp_path / "kv.000001.jsonl").read_text() == "earlier\n" and workers(log) == {}


def test_an_engines_history_and_gaps_come_from_its_replay_socket(stage, engines):
    engine = engines(topic="kv@gpu-1@m", topic_in_replay=True)
    engine.send(stored([1], A))
    _, log = record(stage, "--endpoint", engine.endpoint, "--replay-endpoint", engine.replay_endpoint)
    assert list(eventually(lambda: workers(log))) == ["gpu-1"]
    engine.await_subscriber().send(stored([2], B, 1), lost=True)
    engine.send(stored([3], C, 2))
    eventually(lambda: scores(A + B + C, log) == {"gpu-1": {"0": 12}})


@pytest.mark.parametrize("raw", [[], ["--raw"]])
def test_a_gap_that_cannot_be_filled_clears_the_worker(stage, engines, raw):
    engine = engines(replay=False)
    _, log = record(stage, "--endpoint", engine.endpoint, *raw)
    engine.await_subscriber().send(stored([1], A))
    engine.send(removed(1), lost=True)
    engine.send(stored([4], D))
    eventually(lambda: scores(D, log, "--model", "m") == {"0": {"0": 4}})
    assert scores(A, log, "--model", "m") == {} and workers(log)["0"]["gaps"] == 1
    assert ("payload_b64" in log.read_text()) == bool(raw)
    assert not raw or stat.S_IMODE(log.stat().st_mode) == 0o600


def test_engines_that_dial_one_recorder_are_told_apart(stage, engines):
    endpoint = local_endpoint()
    _, log = record(stage, "--endpoint", endpoint, "--bind")
    engines(dial=endpoint, topic="kv@one@m").await_subscriber().send(stored([1], A))
    engines(dial=endpoint, topic="kv@two@m", rank=1).await_subscriber().send(stored([1, 2], A + B))
    eventually(lambda: scores(A + B, log) == {"one": {"0": 4}, "two": {"1": 8}})


@pytest.mark.parametrize("raw", [[], ["--raw"]])
def test_ranks_that_share_one_sequence_are_no_gap(stage, engines, raw):
    engine = engines(replay=False)
    _, log = record(stage, "--endpoint", engine.endpoint, "--model", "m", *raw)
    engine.await_subscriber()
    for engine.rank, event in (0, stored([1], A)), (1, stored([1], A)), (0, stored([2], B, 1)), (1, stored([2], B, 1)):
        engine.send(event)
    eventually(lambda: scores(A + B, log) == {"0": {"0": 8, "1": 8}})


def test_a_full_disk_is_named():
    result = kvatlas("record", "--endpoint", local_endpoint(), "--bind", "--out", "/dev/full")
    assert result.returncode == 1 and "No space left" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "either --nats or --endpoint"),
        (["--nats", "nats://127.0.0.1:1", "--raw"], "need --endpoint"),
        (["--nats", "http://127.0.0.1:1"], "not a NATS URL"),
        (["--endpoint", "127.0.0.1:1"], "tcp://HOST:PORT"),
        (["--endpoint", "tcp://127.0.0.1:1", "--raw", "--replay-endpoint", "tcp://127.0.0.1:2"], "--raw"),
        (["--endpoint", "tcp://127.0.0.1:1", "--worker", "w" * 600, "--duration", "1ms"], "512"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_files_name_free(tmp_path, flags, cause):
    log = tmp_path / "kv.jsonl"
    result = kvatlas("record", *flags, "--out", log)
    assert result.returncode == 2 and cause in result.stderr
    assert not log.exists() or not log.read_bytes()
