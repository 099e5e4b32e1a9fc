"""The README's set-up, in front of two real vLLM servers that held a shared system prompt before the router started."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import KVATLAS, Stage, eventually, request
from service_api import choosable, scores, warnings, workers
from vllm_servers import BLOCK, await_health, hits, make_model, random_text, start_vllm

# The check has a network namespace to itself.
URLS = {"a": "http://127.0.0.1:8001", "b": "http://127.0.0.1:8002"}
EVENT_PORTS = {"a": 5557, "b": 5558}
SYSTEM = {"role": "system", "content": random_text(600)}
CHATS, TURNS, SALTS = 12, 5, (None, "tenant-1", "tenant-2")


def ask(url, messages, salt):
    body = {"model": "m", "messages": messages, "max_tokens": 40, "ignore_eos": True, "cache_salt": salt}
    reply = request("POST", f"{url}/v1/chat/completions", body, timeout=300)
    assert reply.status == 200, reply.body
    return reply


def question():
    return {"role": "user", "content": random_text(70)}


@pytest.fixture(scope="module", autouse=True)
def warm_and_busy_servers(tmp_path_factory):
    stage, done = Stage(tmp_path_factory.mktemp("vllm")), threading.Event()
    make_model(stage.folder)

    def use_directly():
        for url in URLS.values():
            for salt in SALTS:
                ask(url, [SYSTEM, question()], salt)

    def keep_busy():
        while not done.wait(0.2):
            use_directly()

    try:
        for name, url in URLS.items():
            events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://*:{EVENT_PORTS[name]}"}
            start_vllm(stage, url, "--served-model-name", "m", "--kv-events-config", json.dumps(events))
        await_health(stage, URLS.values())
        use_directly()
        with ThreadPoolExecutor(1) as pool:
            other_clients = pool.submit(keep_busy)
            yield
            done.set()
            other_clients.result()
    finally:
        done.set()
        for process in stage.processes:
            process.stop()


def chat(router, salt):
    """Returns the worker of each turn, the predicted and real hit of each, and the last prompt's messages."""
    messages, replies = [SYSTEM], []
    for _ in range(TURNS):
        messages = [*messages, question()]
        replies.append(ask(router.url, messages, salt))
        messages.append({"role": "assistant", "content": random_text(40)})
    return [reply.headers["x-kvatlas-worker"] for reply in replies], list(map(hits, replies)), messages[:-1]


def check_new_chats(router):
    eventually(lambda: choosable(router) == set(URLS))
    eventually(lambda: all(worker["ranks"][0]["connected"] for worker in workers(router).values()))
    salts = [SALTS[number % len(SALTS)] for number in range(CHATS)]
    with ThreadPoolExecutor(4) as pool:
        chats = list(pool.map(lambda salt: chat(router, salt), salts))

    later_hits = [pair for _, pairs, _ in chats for pair in pairs[1:]]
    returned = sum(worker == homes[0] for homes, _, _ in chats for worker in homes[1:])
    exact = sum(predicted == real for predicted, real in later_hits)
    print(f"of {len(later_hits)} later turns, {returned} returned to their worker and {exact} were predicted exactly")
    assert returned == len(later_hits) and exact >= 0.95 * len(later_hits)
    assert {homes[0] for homes, _, _ in chats} == set(URLS)

    # The history alone could have done that much. Only the index answers /query.
    for salt, (homes, _, messages) in zip(salts, chats, strict=True):
        tokens = request("POST", f"{URLS['a']}/tokenize", {"model": "m", "messages": messages}).json["tokens"]
        assert scores(router, tokens, cache_salt=salt)[homes[0]] == len(tokens) // BLOCK * BLOCK
        assert not any(scores(router, tokens, cache_salt="stranger").values())
    assert warnings(router) == {} and " warning: " not in router.log


def test_a_router_that_reads_the_events_itself(stage):
    listed = ",".join(f"{name}={url}+tcp://127.0.0.1:{EVENT_PORTS[name]}" for name, url in URLS.items())
    router = stage.serve("--model", "m", "--workers", listed)
    check_new_chats(router)
    assert router.stop() == 0
    router.start()
    check_new_chats(router)


def test_a_router_behind_relays_that_started_late(stage):
    broker = stage.nats()
    for name, url in URLS.items():
        stage.start(
            *(KVATLAS, "relay", "--nats", broker.url, "--worker", name, "--model", "m", "--url", url),
            *("--endpoint", f"tcp://127.0.0.1:{EVENT_PORTS[name]}", "--no-checkpoint"),
        )
    router = stage.serve("--nats", broker.url)
    check_new_chats(router)
    assert router.stop() == 0
    router.start()
    check_new_chats(router)
