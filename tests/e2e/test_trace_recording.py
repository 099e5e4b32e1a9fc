"""`serve --trace-out` writes a trace from which the simulator finds what really happened."""

import json
import random
import resource

import pytest
from harness import eventually, kvatlas
from service_api import await_exact, complete, warnings
from simulator import simulate
from streams import Stream, metric


def recording_fleet(stage, trace, *engine_flags):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, "--trace-out", trace)
    for name in "ab":
        stage.mock_engine(name, "--nats", broker.url, *engine_flags)
    await_exact(service, "a", "b")
    return service


def lines_of(trace):
    return [json.loads(line) for line in trace.read_text().splitlines()]


@pytest.mark.parametrize(
    ("first_tokens", "block_size", "repeats_replies"),
    [(258, 16, False), (258, 16, True), (40, 16, True), (258, 128, True), (258, 1, True), (2900, 16, False)],
)
def test_short_chats_simulate_to_their_live_hit_rate(stage, tmp_path, first_tokens, block_size, repeats_replies):
    trace, rng = tmp_path / "trace.jsonl", random.Random(1)
    service = recording_fleet(stage, trace, "--no-delay", "--block-size", block_size)
    chats = [rng.choices(range(1000), k=first_tokens) for _ in range(12)]
    prompt_tokens = cached_tokens = 0
    for _ in range(4):
        for chat in chats:
            body = {"model": "m", "prompt": chat, "max_tokens": 48, "return_token_ids": True}
            reply = service.post("/v1/completions", body, headers={"x-kvatlas-flush": "1"}).json
            prompt_tokens += len(chat)
            cached_tokens += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            chat += reply["choices"][0]["token_ids"] * repeats_replies + rng.choices(range(1000), k=20)
    assert service.stop() == 0

    report = simulate("--trace", trace, "--workers", 2, "--policy", "default")
    assert cached_tokens > prompt_tokens / 2
    assert report["policies"]["default"]["hit_rate"] == pytest.approx(cached_tokens / prompt_tokens, abs=0.03)
    assert report["trace"] == {"dialect": "kvatlas", "id_tokens": max(block_size, 16), "requests": 48, "sessions": 12}
    assert all(len(line["hash_ids"]) == -(-line["input_length"] // 512) for line in lines_of(trace))


def test_a_stream_without_usage_is_counted(stage, tmp_path):
    trace = tmp_path / "trace.jsonl"
    service = recording_fleet(stage, trace, "--no-delay")
    stream = {"model": "m", "stream": True}
    chat = stream | {"messages": [{"role": "user", "content": "Hello"}]}
    service.post("/v1/completions", stream | {"prompt": "Hello", "max_tokens": 700})
    service.post("/v1/chat/completions", chat | {"max_tokens": 37})
    service.post("/v1/chat/completions", chat | {"max_tokens": 5, "stream_options": {"include_usage": True}})
    assert service.stop() == 0
    assert [line["output_length"] for line in lines_of(trace)] == [700, 37, 5]


def test_an_output_that_nobody_counted_is_not_taken_for_one_token(stage, tmp_path):
    trace = tmp_path / "trace.jsonl"
    service = recording_fleet(stage, trace)
    with Stream(service, "/v1/completions", {"model": "m", "prompt": "Hi", "max_tokens": 9999, "stream": True}) as left:
        left.read_until(b"data:")
    eventually(lambda: trace.read_text().endswith("\n"))
    assert "1 of 1 requests has no output length" in kvatlas("simulate", "--trace", trace).stderr


def test_a_full_disk_loses_whole_lines_and_shows_in_status(stage, tmp_path):
    trace = tmp_path / "trace.jsonl"
    service = recording_fleet(stage, trace, "--no-delay")

    def limit_files_to(size):
        resource.prlimit(service.child.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    complete(service, [1] * 100)
    first = eventually(trace.read_text)
    limit_files_to(len(first) + 40)
    complete(service, [2] * 200)
    assert str(trace) in eventually(lambda: warnings(service).get("lines_lost"))["cause"]
    assert trace.read_text() == first and metric(service, "kvatlas_dropped_log_lines_total") >= 1
    assert "lines could not be written" in kvatlas("status", "--url", service.url).stdout

    limit_files_to(resource.RLIM_INFINITY)
    complete(service, [3] * 300)
    assert service.stop() == 0
    assert [line["input_length"] for line in lines_of(trace)] == [100, 300]


def test_a_line_that_a_killed_router_tore_is_left_out(stage, tmp_path):
    trace = tmp_path / "trace.jsonl"
    service = recording_fleet(stage, trace, "--no-delay")
    complete(service, [1] * 100)
    first = eventually(trace.read_text)
    service.kill()
    trace.write_text(first + first[:-2])
    service.start()
    await_exact(service, "a", "b")
    complete(service, [2] * 200)
    assert service.stop() == 0
    result = kvatlas("simulate", "--trace", trace, "--json")
    assert "line 2 is cut short" in result.stderr and json.loads(result.stdout)["trace"]["requests"] == 2
