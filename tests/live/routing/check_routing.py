"""The proxy in front of two real vLLM servers, which form one data-parallel deployment with hybrid load balancing.

Both serve the names `m` and `m-latest`. Node `a` has ranks 0 and 1. Node `b` has ranks 2 and 3, a longer context,
and the adapter `sql`. Every test runs with vLLM's Python server, and again with its Rust front end.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import msgpack
import pytest
import zmq
from harness import Stage, eventually, request
from service_api import choosable, warnings
from vllm_servers import BLOCK, await_health, hits, make_model, random_text, start_vllm

SHORT, LONG = 512, 2048
LENGTH = 4 * BLOCK + 5
HIT = 4 * BLOCK
# The check has a network namespace to itself. Each rank adds its number to the two ZMQ ports.
URLS = {"a": "http://127.0.0.1:8001", "b": "http://127.0.0.1:8002"}
EVENTS, REPLAY = 5600, 5700
NODE_OF_RANK = "aabb"


def start_node(stage, front_end, name, *flags):
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{EVENTS}", "replay_endpoint": f"tcp://*:{REPLAY}"}
    start_vllm(
        *(stage, URLS[name], "--served-model-name", "m", "m-latest", "--api-server-count", 1),
        *("--data-parallel-size", 4, "--data-parallel-size-local", 2, "--data-parallel-hybrid-lb"),
        *("--data-parallel-start-rank", NODE_OF_RANK.index(name), "--data-parallel-address", "127.0.0.1"),
        *("--data-parallel-rpc-port", 9000, "--kv-events-config", json.dumps(events), *flags),
        env={"VLLM_USE_RUST_FRONTEND": str(int(front_end == "rust"))},
    )


@pytest.fixture(scope="module", params=["python", "rust"])
def front_end(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def nodes(tmp_path_factory, front_end):
    folder = tmp_path_factory.mktemp("vllm")
    make_model(folder)
    stage = Stage(folder)
    try:
        start_node(stage, front_end, "a", "--max-model-len", SHORT)
        adapter = ("--enable-lora", "--max-lora-rank", 8, "--lora-modules", f"sql={folder / 'adapter'}")
        start_node(stage, front_end, "b", "--max-model-len", LONG, *adapter)
        await_health(stage, URLS.values())
        owner = request("GET", f"{URLS['a']}/v1/models").json["data"][0]["owned_by"]
        assert owner == {"python": "vllm", "rust": "vllm-frontend-rs"}[front_end]
        yield
    finally:
        for process in stage.processes:
            process.stop()
        stage.close()


class Stores:
    """Reads the ranks' events apart from the router, to learn which rank really computed a prompt."""

    def __init__(self, socket):
        self.socket, self.ranks = socket, {}

    def rank_of(self, text):
        first_block = text[:BLOCK].encode()
        while first_block not in self.ranks:
            _, events, rank = msgpack.unpackb(self.socket.recv_multipart()[-1])[:3]
            self.ranks |= {bytes(event["token_ids"][:BLOCK]): rank for event in events if "token_ids" in event}
        return self.ranks[first_block]


@pytest.fixture
def stores():
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.rcvtimeo, socket.linger = 60_000, 0
        socket.subscribe(b"")
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            monitor.rcvtimeo = 60_000
            for rank in range(4):
                socket.connect(f"tcp://127.0.0.1:{EVENTS + rank}")
                monitor.recv_multipart()
            socket.disable_monitor()
        socket.poll(0)  # sends the subscriptions
        yield Stores(socket)


def serve(stage, *flags, model="m"):
    patience = ("--tokenizer-timeout", 60, "--health-timeout", 60, "--health-interval", "250ms")
    return stage.serve("--model", model, *patience, *flags)


def serve_ranks(stage, *flags):
    """A router that knows every rank and its events, and has read what both nodes serve."""
    for rank, node in enumerate(NODE_OF_RANK):
        sockets = f"tcp://127.0.0.1:{EVENTS + rank}+tcp://127.0.0.1:{REPLAY + rank}"
        flags += ("--workers", f"{node}:{rank}={URLS[node]}+{sockets}")
    router = serve(stage, *flags)
    eventually(lambda: "sql" in listed(router))
    return router


def listed(router):
    return {card["id"] for card in router.get("/v1/models").json["data"]}


def fresh_text(length=LENGTH):
    """A prompt that no rank has seen. Each character is a token."""
    return random_text(length)


def complete(router, text, model="m"):
    reply = router.post("/v1/completions", {"model": model, "prompt": text, "max_tokens": 1, "temperature": 0})
    assert reply.status == 200, reply.body
    return reply


def warm(front_end, rank, text):
    """Has one rank compute a prompt, without the router."""
    node = NODE_OF_RANK[rank]
    number = rank if front_end == "rust" else rank - NODE_OF_RANK.index(node)
    body = {"model": "m", "prompt": text, "max_tokens": 1, "temperature": 0}
    reply = request("POST", f"{URLS[node]}/v1/completions", body, {"X-data-parallel-rank": str(number)})
    assert reply.status == 200, reply.body


def place(reply):
    return reply.headers["x-kvatlas-worker"], int(reply.headers["x-kvatlas-dp-rank"])


def await_indexed(router, text, **fields):
    query = {"model_name": "m", "token_ids": list(text.encode())} | fields
    eventually(lambda: any(each["gpu"] == HIT for each in router.post("/query", query).json["instances"].values()))


def test_each_request_is_computed_by_the_rank_that_the_reply_names(stage, stores):
    router = serve_ranks(stage, "--policy", "round-robin")
    places = set()
    for _ in range(12):
        text = fresh_text()
        worker, rank = place(complete(router, text))
        assert stores.rank_of(text) == rank
        places.add((worker, rank))
    assert places == {("a", 0), ("a", 1), ("b", 2), ("b", 3)}


@pytest.mark.parametrize("rank", range(4))
def test_a_prompt_goes_to_the_rank_that_holds_it(stage, stores, front_end, rank):
    router, text = serve_ranks(stage), fresh_text()
    warm(front_end, rank, text)
    assert stores.rank_of(text) == rank
    await_indexed(router, text)
    reply = complete(router, text)
    assert (place(reply), hits(reply)) == ((NODE_OF_RANK[rank], rank), (HIT, HIT))


@pytest.mark.parametrize(("node", "ranks"), [("a", {0, 1}), ("b", {2, 3})])
def test_the_ranks_of_a_server_known_by_its_url_alone_share_the_work(stage, stores, node, ranks):
    router = serve(stage, "--workers", f"{node}={URLS[node]}")
    texts = [fresh_text() for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: complete(router, text), texts))
    assert {stores.rank_of(text) for text in texts} == ranks


def test_every_name_is_listed(stage):
    assert listed(serve_ranks(stage)) == {"m", "m-latest", "sql"}


@pytest.mark.parametrize(("first", "second"), [("m", "m-latest"), ("m-latest", "m")])
def test_the_names_of_a_model_share_a_cache(stage, first, second):
    router, text = serve_ranks(stage), fresh_text()
    miss = complete(router, text, first)
    assert hits(miss) == (0, 0)
    await_indexed(router, text)
    hit = complete(router, text, second)
    assert (place(hit), hits(hit)) == (place(miss), (HIT, HIT))


def test_an_adapter_goes_only_to_the_worker_that_lists_it(stage):
    router = serve_ranks(stage, "--policy", "round-robin")
    assert {place(complete(router, fresh_text(), "sql")) for _ in range(8)} == {("b", 2), ("b", 3)}


def test_the_hits_of_an_adapter_are_apart_from_those_of_its_base(stage, front_end):
    router, text = serve_ranks(stage), fresh_text()
    warm(front_end, 2, text)
    warm(front_end, 3, text)
    await_indexed(router, text)
    miss = complete(router, text, "sql")
    assert hits(miss) == (0, 0)
    await_indexed(router, text, lora_name="sql")
    hit = complete(router, text, "sql")
    assert (place(hit), hits(hit)) == (place(miss), (HIT, HIT))

    text = fresh_text()
    complete(router, text, "sql")
    await_indexed(router, text, lora_name="sql")
    assert hits(complete(router, text)) == (0, 0)


@pytest.mark.parametrize("policy", ["default", "round-robin"])
def test_a_long_prompt_goes_where_it_fits(stage, policy):
    router = serve_ranks(stage, "--policy", policy)
    assert {place(complete(router, fresh_text(SHORT + 100)))[0] for _ in range(8)} == {"b"}


def test_a_model_that_the_engine_does_not_serve_is_diagnosed(stage):
    router = serve(stage, "--workers", f"a={URLS['a']}", model="other")
    cause = eventually(lambda: warnings(router).get("wrong_model"), timeout=20)["cause"]
    assert 'serves "m"' in cause and '"other"' in cause
    for _ in range(4):
        assert router.post("/v1/completions", {"model": "other", "prompt": "hello"}).status != 200
    assert "tokenizer_down" not in warnings(router)


CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 3}
STREAMS = {
    "/v1/chat/completions": (CHAT, b'"finish_reason":"length"'),
    "/v1/responses": ({"input": "hello", "max_output_tokens": 3}, b"response.output_text.delta"),
    "/v1/messages": (CHAT, b"content_block_delta"),
}


def event_names(reply):
    """Repeats count once, because vLLM merges the deltas that are ready together."""
    names = (line for line in reply.body.splitlines() if line.startswith((b"event:", b"data: [DONE]")))
    return [name for name, _ in groupby(names)]


@pytest.mark.parametrize("route", STREAMS)
def test_a_stream_passes_from_every_rank(stage, route):
    fields, token = STREAMS[route]
    body = fields | {"model": "m-latest", "stream": True, "temperature": 0}
    direct = request("POST", URLS["a"] + route, body)
    router = serve_ranks(stage, "--policy", "round-robin")
    replies = [router.post(route, body) for _ in range(4)]
    for reply in replies:
        assert reply.status == 200 and token in reply.body, reply.body
        assert event_names(reply) == event_names(direct)
    assert {place(reply)[1] for reply in replies} == {0, 1, 2, 3}


@pytest.mark.parametrize(("stop", "start"), [("/sleep", "/wake_up"), ("/pause?mode=keep", "/resume")])
def test_a_sleeping_server_gets_no_requests_until_it_wakes(stage, stop, start):
    router = serve_ranks(stage, "--policy", "round-robin")

    def workers_used():
        return {place(complete(router, fresh_text()))[0] for _ in range(8)}

    assert request("POST", URLS["b"] + stop).status == 200
    try:
        eventually(lambda: choosable(router) == {"a"}, timeout=20)
        assert workers_used() == {"a"}
    finally:
        assert request("POST", URLS["b"] + start).status == 200
    eventually(lambda: choosable(router) == {"a", "b"})
    assert workers_used() == {"a", "b"}
