"""Streamed chats of the official client, through the proxy, with two real vLLM servers."""

import os
import random
import shlex

import openai
import pytest
from harness import eventually, free_port, request

# The first four chats stay together, since their common first block is not yet known to be widely shared.
CHATS, TURNS = 7, 3
WORDS = ["river", "stone", "cloud", "apple", "seven", "green", "house", "light", "north", "paper"]


@pytest.fixture
def servers(stage):
    """For each vLLM server: its URL, its event endpoint and its replay endpoint."""
    ports = [[free_port() for _ in range(3)] for _ in range(2)]
    processes = [stage.start(*shlex.split(os.environ["KVATLAS_VLLM_COMMAND"]), *three) for three in ports]

    def is_up(process, port):
        assert process.child.poll() is None, process.log[-3000:]
        try:
            return request("GET", f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    try:
        eventually(lambda: all(map(is_up, processes, [three[0] for three in ports])), timeout=1200)
        yield [(f"http://127.0.0.1:{a}", f"tcp://127.0.0.1:{b}", f"tcp://127.0.0.1:{c}") for a, b, c in ports]
    finally:
        for process in processes:
            process.stop()


def take_turn(client, model, messages):
    """Appends the reply, and returns the worker, the predicted hit and the usage."""
    raw = client.chat.completions.with_raw_response.create(
        model=model, messages=messages, max_tokens=8, temperature=0, stream=True, stream_options={"include_usage": True}
    )
    chunks = list(raw.parse())
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    messages.append({"role": "assistant", "content": text})
    return raw.headers["x-kvatlas-worker"], int(raw.headers["x-kvatlas-cached-tokens"]), chunks[-1].usage


def test_later_turns_return_to_their_worker_and_hit(stage, servers):
    patience = ["--tokenizer-timeout", 60, "--health-timeout", 60]
    router = stage.serve(*patience, env={"KVATLAS_PROXY_TOKEN": "secret"})
    model = request("GET", f"{servers[0][0]}/v1/models").json["data"][0]["id"]
    for n, (url, events, replay) in enumerate(servers):
        worker = {"instance_id": n, "model_name": model, "url": url, "block_size": 16}
        assert (
            router.post("/register", worker | {"endpoint": events, "bind": True, "replay_endpoint": replay}).status
            == 201
        )
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="secret", max_retries=0)
    assert [card.id for card in client.models.list()] == [model]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="absent", messages=[{"role": "user", "content": "a"}])

    rng = random.Random(1)
    chats = [[{"role": "system", "content": "Be brief."}] for _ in range(CHATS)]
    earlier, exact = {}, 0
    for _ in range(TURNS):
        for n in rng.sample(range(CHATS), CHATS):
            chats[n].append({"role": "user", "content": " ".join([WORDS[n], *rng.choices(WORDS, k=29)])})
            worker, predicted, usage = take_turn(client, model, chats[n])
            cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
            print(
                f"\nchat {n}: worker {worker}, {cached} of {usage.prompt_tokens} cached, {predicted} predicted", end=""
            )
            exact += predicted == cached
            if n in earlier:
                home, prompt_tokens = earlier[n]
                assert worker == home and cached > prompt_tokens - 32 and cached > 0
            earlier[n] = worker, usage.prompt_tokens
    assert {home for home, _ in earlier.values()} == {"0", "1"}
    assert exact == CHATS * TURNS
    assert router.get("/status").json["traffic"]["text_requests"] == 0
