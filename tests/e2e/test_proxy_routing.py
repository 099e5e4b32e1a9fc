"""Where the proxy sends requests, and on whose behalf."""

import json
from collections import Counter

import pytest
from fake_worker import register, tokenize
from harness import eventually
from streams import Stream, metric

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def words(topic, count=400):
    return " ".join(f"{topic}{n}" for n in range(count))


def chat(*turns, **fields):
    return {"model": "m", "max_tokens": 2, "messages": [{"role": "user", "content": turn} for turn in turns]} | fields


def worker_of(reply):
    assert reply.status == 200, reply.body
    return reply.headers["x-kvatlas-worker"]


def cached(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def fleet(stage, *engine_flags, serve_flags=()):
    """A router, and one engine for each list of flags, all found through NATS."""
    nats = stage.nats()
    router = stage.serve("--nats", nats.url, *serve_flags)
    engines = [stage.mock_engine(f"w{n}", "--nats", nats.url, *flags) for n, flags in enumerate(engine_flags)]
    eventually(lambda: len(router.get("/workers").json) == len(engines))
    return router, engines


def wait_until_indexed(router, engine, body, **query):
    tokens = engine.post("/tokenize", body).json["tokens"]
    whole = len(tokens) // 16 * 16

    def matched():
        instances = router.post("/query", {"model_name": "m", "token_ids": tokens} | query).json["instances"]
        return any(instance["longest_matched"] == whole for instance in instances.values())

    eventually(matched)


def problems(router):
    return [problem["code"] for problem in router.get("/status").json["problems"]]


def test_conversations_that_share_a_system_prompt_return_to_their_workers_as_predicted(stage):
    router, engines = fleet(stage, *[["--no-delay"]] * 3)
    firsts = [chat(words("sys", 40), words(topic)) for topic in "abcdef"]
    homes = [worker_of(router.post(CHAT, body)) for body in firsts]
    assert len(set(homes)) > 1
    for body, home in zip(firsts, homes, strict=True):
        wait_until_indexed(router, engines[0], body)
        reply = router.post(CHAT, body | {"messages": [*body["messages"], {"role": "user", "content": "And then?"}]})
        assert worker_of(reply) == home
        assert int(reply.headers["x-kvatlas-cached-tokens"]) == cached(reply) > 400
    assert router.get("/status").json["traffic"]["exact_predictions"] >= 6


def test_a_burst_with_one_new_prefix_stays_together_without_showing_in_queries(stage):
    router, _ = fleet(stage, *[["--step-time", "1h"]] * 4)
    prefix = list(range(8000))
    clients = [Stream(router, COMPLETIONS, {"model": "m", "prompt": [*prefix, n]}) for n in range(3)]
    eventually(lambda: sum(entry["active_requests"] for entry in router.get("/loads").json) == len(clients))
    assert max(entry["active_requests"] for entry in router.get("/loads").json) == len(clients)
    assert router.post("/query", {"model_name": "m", "token_ids": prefix}).json["scores"] == {}


def test_distinct_prompts_at_once_spread_evenly(stage):
    router, _ = fleet(stage, *[["--step-time", "1h"]] * 4)
    clients = [Stream(router, CHAT, chat(words(f"p{n:02}x", 2000))) for n in range(32)]
    eventually(lambda: sum(entry["active_requests"] for entry in router.get("/loads").json) == len(clients))
    assert [entry["active_requests"] for entry in router.get("/loads").json] == [8] * 4


def test_the_chosen_rank_reaches_the_engine(stage):
    router, (engine,) = fleet(stage, ["--no-delay", "--dp-ranks", 2])
    eventually(lambda: len(router.get("/loads").json) == 2)
    for rank, topic in enumerate("ab"):
        body = chat(words(topic))
        engine.post(CHAT, body, headers={"X-data-parallel-rank": str(rank)})
        wait_until_indexed(router, engine, body)
        for _ in range(2):
            reply = router.post(CHAT, body, headers={"X-data-parallel-rank": str(1 - rank)})
            assert reply.headers["x-kvatlas-dp-rank"] == str(rank) and cached(reply) >= 400


def test_a_rank_with_a_url_of_its_own_is_not_named(stage, fake):
    router = stage.serve("--policy", "round-robin")
    ranks = [fake(router, dp_rank=rank) for rank in range(2)]
    for _ in range(2):
        router.post(COMPLETIONS, {"prompt": [1]})
    assert [rank.got(COMPLETIONS)[0].headers["x-data-parallel-rank"] for rank in ranks] == [None, None]


def test_adapters_go_only_to_workers_that_list_them_and_hit_apart_as_salts_do(stage):
    router, engines = fleet(stage, ["--no-delay"], ["--no-delay", "--adapter", "a"])
    eventually(lambda: [card["id"] for card in router.get("/v1/models").json["data"]] == ["m", "a"])
    assert router.get("/v1/models/m").json["max_model_len"] == 1 << 20
    assert router.get("/v1/models/b").status == router.post(CHAT, chat("x", model="b")).status == 404
    assert {worker_of(router.post(CHAT, chat(words(topic), model="a"))) for topic in "abcd"} == {"w1"}
    for fields, query in [({}, {}), ({"model": "a"}, {"lora_name": "a"}), ({"cache_salt": "s"}, {"cache_salt": "s"})]:
        body = chat(words("x"), **fields)
        for expected in (0, 400):
            reply = router.post(CHAT, body)
            assert int(reply.headers["x-kvatlas-cached-tokens"]) == cached(reply) == expected
            wait_until_indexed(router, engines[1], body, **query)


def test_tokenizing_is_spread_over_the_workers_or_sent_to_one_server(stage, fake):
    router = stage.serve()
    workers = [fake(router, name) for name in "abc"]
    for _ in range(6):
        router.post(COMPLETIONS, {"model": "m", "prompt": "text"})
    assert [len(worker.got("/tokenize")) for worker in workers] == [2, 2, 2]

    tokenizer = fake(None)
    router = stage.serve("--tokenizer-url", tokenizer.url)
    worker = fake(router)
    router.post(COMPLETIONS, {"model": "m", "prompt": ["first", "second"], "add_special_tokens": False, "n": 2})
    assert json.loads(tokenizer.got("/tokenize")[0].body) == {
        "model": "m",
        "prompt": "first",
        "add_special_tokens": False,
    }
    assert not worker.got("/tokenize")


BROKEN_TOKENIZERS = {
    "error": lambda h: h.reply(500, {}),
    "nonsense": lambda h: h.reply(200, {"tokens": [-1]}),
    "silence": lambda h: h.wait_for_hang_up(),
}


@pytest.mark.parametrize("fault", BROKEN_TOKENIZERS)
def test_a_broken_tokenizer_is_left_alone_and_text_history_takes_over(stage, fake, fault):
    tokenizer = fake(None, routes={"/tokenize": BROKEN_TOKENIZERS[fault]})
    router = stage.serve("--tokenizer-url", tokenizer.url, "--tokenizer-timeout", "200ms")
    for name in "abc":
        fake(router, name)
    homes = {topic: worker_of(router.post(CHAT, chat(words(topic)))) for topic in "abcdefgh"}
    assert len(set(homes.values())) > 1
    assert {topic: worker_of(router.post(CHAT, chat(words(topic), "more"))) for topic in reversed(homes)} == homes
    assert len(tokenizer.got("/tokenize")) < 10
    eventually(lambda: "tokenizer_down" in problems(router))
    if fault == "error":
        tokenizer.routes["/tokenize"] = tokenize
        eventually(lambda: router.post(CHAT, chat("x")) and "tokenizer_down" not in problems(router))


def test_one_broken_worker_or_a_refused_prompt_does_not_stop_tokenizing(stage, fake):
    router = stage.serve()
    broken = fake(router, "broken", {"/tokenize": BROKEN_TOKENIZERS["error"]})
    sound = fake(router, "sound", {"/tokenize": lambda h: h.reply(400, {}) if b"bad" in h.body else tokenize(h)})
    for text in ["bad"] * 10 + ["good"] * 10:
        assert router.post(CHAT, chat(text)).status == 200
    assert len(sound.got("/tokenize")) == 20 and len(broken.got("/tokenize")) < 8
    assert metric(router, "kvatlas_tokenizer_fallbacks_total") == 0


def with_image(topic, turns):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + topic * 50_000}}
    return CHAT, chat([image, {"type": "text", "text": words("same")}], *["more"] * turns)


def anthropic(topic, turns):
    # Its clients move the cache_control mark to the newest message.
    texts = [words(topic), *["more"] * turns]
    marked = [{"type": "text", "cache_control": {"type": "ephemeral"}, "text": texts.pop()}]
    return "/v1/messages", chat(*texts, marked, system="Be brief.")


def responses(topic, turns):
    turn = {"role": "user", "content": words(topic)}
    return "/v1/responses", {"model": "m", "input": [turn] * (turns + 1) if turns else words(topic)}


@pytest.mark.parametrize("form", [with_image, anthropic, responses])
def test_what_cannot_be_tokenized_is_routed_on_its_text(stage, fake, form):
    router = stage.serve()
    workers = [fake(router, name) for name in "abc"]
    homes = {topic: worker_of(router.post(*form(topic, 0))) for topic in "abcde"}
    assert len(set(homes.values())) > 1
    for topic in "caebd":
        reply = router.post(*form(topic, 1))
        assert worker_of(reply) == homes[topic] and 0 < int(reply.headers["x-kvatlas-cached-tokens"]) < 2000
    assert not any(worker.got("/tokenize") for worker in workers)
    eventually(lambda: router.get("/status").json["tokenizer"]["untokenizable"] == 10)


def test_a_stored_response_is_asked_of_the_worker_that_made_it(stage, fake):
    router = stage.serve("--policy", "round-robin")
    for name in "abc":
        fake(router, name, {"/v1/responses": lambda h, name=name: h.reply(200, {"id": f"resp_{name}"})})
    home = worker_of(router.post("/v1/responses", {"model": "m", "input": "a"}))
    for _ in range(2):
        follow_up = {"model": "m", "input": "b", "previous_response_id": f"resp_{home}"}
        assert worker_of(router.post("/v1/responses", follow_up)) == home
        assert worker_of(router.get(f"/v1/responses/resp_{home}")) == home


def test_usage_is_compared_with_the_prediction_however_the_stream_is_cut(stage, fake):
    router = stage.serve()
    details = iter([{"cached_tokens": 0}, {"cached_tokens": 16}, None])

    def stream(handler):
        decoy = {"text": '"usage":{"prompt_tokens":1}', "usage": None}
        usage = {"usage": {"prompt_tokens": 40, "prompt_tokens_details": next(details)}}
        handler.begin()
        for byte in f"data: {json.dumps(usage)}\n\ndata: {json.dumps(decoy)}\n\n".encode():
            handler.chunk(bytes([byte]))
        handler.chunk(b"")

    fake(router, routes={COMPLETIONS: stream})
    for n in range(3):
        router.post(COMPLETIONS, {"prompt": [n] * 40})
    eventually(lambda: router.get("/status").json["traffic"]["compared_requests"] == 3)
    assert router.get("/status").json["traffic"]["exact_predictions"] == 2


ANTHROPIC_USAGE = {"input_tokens": 8, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 2992}


@pytest.mark.parametrize(
    ("first", "last", "hit"),
    [
        (None, ANTHROPIC_USAGE, 1000),
        (None, {"input_tokens": 8, "cache_read_input_tokens": None, "cache_creation_input_tokens": 3992}, 0),
        (None, {"input_tokens": 3000, "cache_read_input_tokens": 1000}, 1000),
        (None, ANTHROPIC_USAGE | {"prompt_tokens": 4000}, 1000),
        ({"input_tokens": 4000}, ANTHROPIC_USAGE, 1000),
        (ANTHROPIC_USAGE, {}, 1000),
        (ANTHROPIC_USAGE, {"input_tokens": 8}, 1000),
    ],
)
def test_anthropics_usage_adds_up_to_the_whole_prompt(stage, fake, first, last, hit):
    """The reply is a stream if it has a `first` usage."""

    def answer(handler):
        final = {"usage": last | {"output_tokens": 5}}
        if first is None:
            return handler.reply(200, {"type": "message"} | final)
        handler.begin()
        events = {"message_start": {"message": {"usage": first}}, "content_block_delta": {}, "message_delta": final}
        for name, fields in (events | {"message_stop": {}}).items():
            handler.chunk(f"event: {name}\ndata: {json.dumps({'type': name} | fields)}\n\n".encode())
        handler.chunk(b"")

    router = stage.serve()
    fake(router, routes={"/v1/messages": answer})
    worker_of(router.post("/v1/messages", chat("a")))
    eventually(lambda: router.get("/status").json["traffic"]["requests"])
    traffic = router.get("/status").json["traffic"]
    assert (traffic["cached_tokens"], traffic["prompt_tokens"]) == (hit, 4000)


def test_the_proxys_token_is_exchanged_for_the_engines_key(stage, fake):
    router = stage.serve(env={"KVATLAS_PROXY_TOKEN": "front", "KVATLAS_ENGINE_API_KEY": "back"})
    worker = fake(router)
    for headers in ({}, {"Authorization": "Bearer back"}):
        assert router.post(CHAT, chat("a"), headers=headers).json["error"]["type"] == "authentication_error"
        assert router.get("/v1/models", headers=headers).status == router.post("/tokenize", {}).status == 401
    assert not worker.got(CHAT)
    for headers in ({"Authorization": "Bearer front"}, {"x-api-key": "front"}):
        assert router.post(CHAT, chat("a"), headers=headers).status == 200
    eventually(lambda: worker.got("/health") and worker.got("/v1/models") and worker.got("/tokenize"))
    assert {request.headers["authorization"] for request in worker.received} == {"Bearer back"}
    assert not any("front" in str(request.headers) for request in worker.received)


def test_without_a_token_the_engine_judges_the_clients_own_key(stage):
    router = stage.serve(env={"KVATLAS_ENGINE_API_KEY": "key"})
    engine = stage.mock_engine("w", "--no-delay", env={"KVATLAS_API_KEY": "key"})
    register(router, "w", engine.url)
    assert router.post(CHAT, chat("a")).status == router.get("/v1/models").status == 401
    assert router.post(CHAT, chat("a"), headers={"Authorization": "Bearer key"}).status == 200
    assert metric(router, "kvatlas_tokenizer_failures_total") == 0


def test_tenant_headers_count_only_when_they_are_trusted(stage, fake):
    headers = {"X-Group": "team", "X-Salt": 'sa"lt'}
    for flags in ([], ["--group-header", "x-group", "--salt-header", "x-salt"]):
        router = stage.serve(*flags)
        default, team = fake(router, "default"), fake(router, "team", routing_group="team")
        for fields in ({}, {"cache_salt": "other"}, {"cache_salt": None}):
            body = fields | {"model": "m", "prompt": [1]}
            assert worker_of(router.post(COMPLETIONS, body, headers=headers)) == ("team" if flags else "default")
            sent = (team if flags else default).got(COMPLETIONS)[-1]
            assert json.loads(sent.body) == (body | {"cache_salt": 'sa"lt'} if flags else body)
            assert sent.body.count(b"cache_salt") <= 1
    router.post("/v1/embeddings", b" {}", headers=headers | {"Content-Type": "text/plain"})
    assert json.loads(team.got("/v1/embeddings")[0].body) == {"cache_salt": 'sa"lt'}
    assert router.post(COMPLETIONS, body, headers={"X-Group": "nobody"}).status == 404


def test_shadow_scores_requests_and_forwards_none(stage):
    router, engines = fleet(stage, ["--no-delay"], ["--no-delay"], serve_flags=["--shadow"])
    body = chat(words("a"))
    engines[1].post(CHAT, body)
    wait_until_indexed(router, engines[1], body)
    score = router.post(CHAT, body).json
    assert (score["shadow"], score["worker_id"], score["cached_tokens"]) == (True, "w1", 400)
    assert [metric(engine, "vllm:request_success_total") for engine in engines] == [0, 1]
    assert Counter(entry["active_requests"] for entry in router.get("/loads").json) == {0: 2}
    eventually(lambda: router.get("/status").json["traffic"]["requests"] == 1)
