import json
from pathlib import Path

import pytest
from harness import eventually, kvatlas
from streams import Stream, metric


def complete(engine, prompt, headers=None, **fields):
    reply = engine.post("/v1/completions", {"model": "m", "prompt": prompt, "max_tokens": 1} | fields, headers=headers)
    assert reply.status == 200, reply.body
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_hit_is_whole_blocks_and_leaves_one_token_to_compute(stage):
    engine = stage.mock_engine("w", "--block-size", 4)
    assert complete(engine, list(range(16))) == 0
    assert complete(engine, list(range(16))) == 12
    assert complete(engine, list(range(17))) == 16
    assert complete(engine, [*range(6), 99, 99, 99]) == 4
    assert engine.post("/reset_prefix_cache").status == 200
    assert complete(engine, list(range(17))) == 0


def test_adapters_salts_and_ranks_have_separate_caches(stage):
    engine = stage.mock_engine("w", "--no-delay", "--adapter", "a", "--dp-ranks", 2)
    prompt = list(range(33))
    for expected in (0, 32):
        for rank in "01":
            for fields in ({}, {"model": "a"}, {"cache_salt": "s"}):
                assert complete(engine, prompt, {"X-data-parallel-rank": rank}, **fields) == expected
    assert [(card["id"], card["parent"]) for card in engine.get("/v1/models").json["data"]] == [("m", None), ("a", "m")]


def test_a_full_cache_evicts_the_oldest_prompt(stage):
    engine = stage.mock_engine("w", "--no-delay", "--cache-tokens", 160)
    first, second, third = ([n] * 65 for n in range(3))
    assert [complete(engine, prompt) for prompt in (first, second, third, third)] == [0, 0, 0, 64]
    assert complete(engine, first) < 64


def test_a_chat_uses_the_tokens_of_tokenize_and_its_next_turn_hits_the_reply(stage):
    engine = stage.mock_engine("w", "--no-delay", "--block-size", 1)
    messages = [{"role": "user", "content": "Où est le café?"}]
    first = engine.post("/v1/chat/completions", {"messages": messages, "return_token_ids": True}).json
    assert first["prompt_token_ids"] == engine.post("/tokenize", {"messages": messages}).json["tokens"]
    messages += [first["choices"][0]["message"], {"role": "user", "content": [{"type": "text", "text": "Merci"}]}]
    usage = engine.post("/v1/chat/completions", {"messages": messages}).json["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize("pace", [["--no-delay"], ["--step-time", "0", "--decode-time", "0.01ms"]])
def test_a_stream_says_what_the_whole_reply_says(stage, pace):
    engine = stage.mock_engine("w", *pace)
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_completion_tokens": 600}
    whole = engine.post("/v1/chat/completions", body).json
    text = engine.post("/v1/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}).body
    *events, done, _ = text.split(b"\n\n")
    *chunks, last = [json.loads(event.removeprefix(b"data: ")) for event in events]
    assert done == b"data: [DONE]"
    assert "".join(c["choices"][0]["delta"]["content"] for c in chunks) == whole["choices"][0]["message"]["content"]
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert last["usage"]["completion_tokens"] == 600


def test_requests_wait_for_room_and_a_hang_up_makes_it(stage):
    engine = stage.mock_engine("w", "--cache-tokens", 160)
    with Stream(engine, "/v1/completions", {"prompt": [1] * 150, "max_tokens": 10**6, "stream": True}) as hog:
        hog.read_until(b"data: ")
        waiter = Stream(engine, "/v1/completions", {"prompt": [2] * 150, "stream": True})
        eventually(lambda: metric(engine, "vllm:num_requests_waiting") == 1)
    with waiter:
        waiter.read_until(b"[DONE]")
    assert metric(engine, "vllm:request_success_total", 'finished_reason="abort"') == 1
    assert metric(engine, "vllm:kv_cache_usage_perc") == 0


def test_evicted_prompts_come_back_from_host_memory_and_from_disk(stage, tmp_path):
    sizes = ["--cache-tokens", 160, "--host-cache-tokens", 320, "--disk-cache-tokens", 3200]
    engine = stage.mock_engine("w", "--no-delay", *sizes, "--disk-dir", tmp_path / "disk")
    reused, *others = ([n] * 129 for n in range(6))
    assert [complete(engine, prompt) for prompt in (reused, others[0], reused)] == [0, 0, 128]
    assert [complete(engine, prompt) for prompt in (*others[1:], reused)] == [0, 0, 0, 0, 128]
    # Only the prompt that was used twice has reached the disk.
    engine.kill()
    engine.start()
    assert [complete(engine, prompt) for prompt in (reused, others[0])] == [128, 0]

    assert engine.stop() == 0
    for file in filter(Path.is_file, (tmp_path / "disk").rglob("*")):
        file.write_bytes(file.read_bytes().replace(b"mock-kv:", b"damaged!"))
    engine.start()
    assert complete(engine, reused) == 0


def test_wrong_bytes_on_a_hit_end_the_engine(stage):
    engine = stage.mock_engine("w", "--no-delay", "--cache-tokens", 160, "--host-cache-tokens", 320)
    for n in range(2):
        complete(engine, [n] * 129)
    process = Path(f"/proc/{engine.child.pid}")
    try:
        memory = open(process / "mem", "r+b", buffering=0)  # noqa: SIM115
    except PermissionError:
        pytest.skip("this user may not write a child's memory")
    with memory:
        for line in (process / "maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if " rw-p " in line and end - start < 1 << 23:
                memory.seek(start)
                content, place = memory.read(end - start), -1
                while (place := content.find(b"mock-kv:", place + 1)) >= 0:
                    if place % 256 == 0:
                        memory.seek(start + place)
                        memory.write(b"?")
    with pytest.raises(ConnectionError):
        complete(engine, [0] * 129)
    assert engine.child.wait(30) == 1 and "wrong bytes" in engine.log


def test_bad_requests_get_openai_errors(stage):
    engine = stage.mock_engine("w", "--cache-tokens", 32)
    for body, status, words in [
        (b"{", 400, "JSON"),
        ({}, 400, "prompt is missing"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [1, -1]}, 400, "prompt[1]"),
        ({"prompt": [2**32]}, 400, "prompt[0]"),
        ({"prompt": ["a", "b"]}, 400, "one prompt"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": [1] * 33}, 400, "maximum context length is 32"),
        ({"prompt": "a", "model": "other"}, 404, "other"),
    ]:
        reply = engine.post("/v1/completions", body)
        assert reply.status == status
        assert words in reply.json["error"]["message"]
    assert engine.stop() == 0


def test_wrong_usage_and_a_taken_port_are_named(stage):
    engine = stage.mock_engine("w")
    command = ["mock-engine", "--worker", "w", "--model", "m", "--listen", f"127.0.0.1:{engine.port}"]
    small = kvatlas(*command, "--cache-tokens", 15)
    assert small.returncode == 2 and "--cache-tokens" in small.stderr
    taken = kvatlas(*command)
    assert taken.returncode == 1 and "already in use" in taken.stderr
