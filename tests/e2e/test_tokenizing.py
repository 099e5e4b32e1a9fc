"""How the router gets a prompt's tokens: only a chat's new turn is tokenized, and the result is checked."""

import json
import random
import struct
import threading

import pytest
from chats import APIS, as_anthropic, has_tokens, hit_of, text, tools, turns
from fake_dynamo import Dynamo
from fake_engine import stored
from harness import eventually
from service_api import attach, await_exact, nats_fleet, register, scores
from streams import Stream
from templated_engine import (
    CHAT,
    IMAGE_TOKENS,
    RENDER,
    Engine,
    count,
    forgets_reasoning,
    has_a_date,
    marks_the_first_call,
    moves_the_system_prompt,
    numbers_its_turns,
    plain,
    trims_earlier_turns,
)
from xxhash import xxh3_64_intdigest


def notices(router):
    return [problem for problem in router.get("/status").json["problems"] if problem["code"] == "tokenizing_whole"]


@pytest.fixture
def rng():
    return random.Random(1)


@pytest.fixture
def start(stage, fake):
    def start(engine, *flags, **options):
        router = stage.serve(*flags, **options)
        engine.worker = fake(router, routes=engine.routes, block_size=1)
        return router

    return start


@pytest.mark.parametrize("template", [plain, forgets_reasoning, marks_the_first_call, trims_earlier_turns])
@pytest.mark.parametrize(("reasoning", "calls"), [(False, 0), (True, 0), (False, 3), (True, 3)])
def test_a_long_chat_gets_the_right_tokens_for_a_quarter_of_the_work(start, rng, template, reasoning, calls):
    engine = Engine(template)
    router, total = start(engine), 0
    functions = tools(rng, 10 * calls)
    for messages in turns(rng, text(rng, 40_000), size=200, reasoning=reasoning, calls=calls):
        body = {"messages": messages, "tools": functions}
        total += len(tokens := engine.tokens(body))
        assert has_tokens(router, body, tokens)
    eventually(lambda: count(router, "engine_tokens") == sum(engine.tokenized))
    assert sum(engine.tokenized) < total / 4
    assert count(router, "checks") > 0 and count(router, "failed_checks") == 0


def test_a_later_turn_takes_one_call_with_nothing_but_its_new_messages(start, rng):
    engine = Engine(forgets_reasoning)
    router, functions = start(engine), tools(rng, 30)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text(rng, 30_000)}]
    for n in range(8):
        before = len(engine.worker.got("/tokenize"))
        engine.cost_of(router, {"messages": chat, "tools": functions})
        call = {"id": f"call-{n}", "type": "function", "function": {"name": f"tool{n}", "arguments": f'{{"n":{n}}}'}}
        chat += [{"role": "assistant", "content": "", "tool_calls": [call]}]
        chat += [{"role": "tool", "tool_call_id": call["id"], "content": f"Result {n}"}]
    (sent,) = (request.body for request in engine.worker.got("/tokenize")[before:] if b"tool20" not in request.body)
    assert len(sent) < 1500 and b"Result 6" in sent and b"Result 5" not in sent


def test_new_chats_share_the_work_on_their_system_prompt_and_tools(start, rng):
    engine = Engine()
    router, system, functions = start(engine), text(rng, 20_000), tools(rng, 20)
    costs = [engine.cost_of(router, {"messages": next(turns(rng, system)), "tools": functions}) for _ in range(12)]
    assert costs[0] == 1 and max(costs[2:]) < 0.05


def test_retried_regenerated_and_edited_turns_continue_from_where_they_branch(start, rng):
    engine = Engine()
    router = start(engine)
    requests = list(turns(rng, text(rng, 20_000), count=8))
    for messages in requests:
        engine.cost_of(router, {"messages": messages})
    for retried in (requests[-1], requests[2]):
        assert engine.cost_of(router, {"messages": retried}) == 0
    for edited in (requests[-1], requests[3]):
        assert 0 < engine.cost_of(router, {"messages": [*edited[:-1], {"role": "user", "content": "No, this."}]}) < 0.1
    changed = [*requests[-1][:4], {"role": "assistant", "content": "Shorter."}, *requests[-1][5:]]
    assert 0 < engine.cost_of(router, {"messages": changed}) < 0.3


def test_nothing_is_shared_between_tenants_adapters_groups_tools_or_arguments(start, rng):
    engine = Engine()
    router = start(engine)
    register(router, "tuned", url=engine.worker.url, block_size=1, adapters=["a"])
    register(router, "other", url=engine.worker.url, block_size=1, routing_group="g")
    first, second = turns(rng, text(rng, 8000), count=2)
    scopes = [({}, fields) for fields in ({}, {"cache_salt": "s"}, {"lora_name": "a"}, {"routing_group": "g"})]
    scopes += [({"tools": tools(rng, 1)}, {}), ({"chat_template_kwargs": {"enable_thinking": False}}, {})]
    for arguments, fields in scopes:
        assert engine.cost_of(router, {"messages": first} | arguments, **fields) == 1
        assert engine.cost_of(router, {"messages": second} | arguments, **fields) < 0.2


def test_a_template_that_rewrites_earlier_turns_is_tokenized_whole(start, rng):
    engine = Engine(moves_the_system_prompt)
    router = start(engine)
    for messages in turns(rng, text(rng, 8000), count=30):
        assert engine.cost_of(router, {"messages": messages}) == 1
    assert len(engine.tokenized) < 2.5 * 30


def test_a_difference_makes_its_model_fall_back_and_says_so(start, rng, fake):
    engine, sound = Engine(numbers_its_turns), Engine()
    router = start(engine)
    fake(router, "sound", sound.routes, model="n", block_size=1)
    requests = turns(rng, text(rng, 8000))
    for _ in range(5):
        assert router.post(CHAT, {"model": "m", "messages": next(requests)}).status == 200
    (notice,) = eventually(lambda: notices(router))
    assert notice["severity"] == "notice" and '"m"' in notice["cause"] and count(router, "failed_checks") > 0
    assert [engine.cost_of(router, {"messages": next(requests)}) for _ in range(3)] == [1, 1, 1]
    assert [sound.cost_of(router, {"messages": next(requests)}, model_name="n") < 1 for _ in range(2)] == [False, True]


def test_an_engine_that_returns_with_another_template_is_noticed_at_once(start, rng):
    engine = Engine()
    router, requests = start(engine), turns(rng, text(rng, 8000))
    for _ in range(8):
        engine.cost_of(router, {"messages": next(requests)})
    eventually(lambda: count(router, "engine_tokens") == sum(engine.tokenized))
    engine.template = has_a_date
    assert [engine.cost_of(router, {"messages": next(requests)}) < 1 for _ in range(3)] == [False, True, True]
    assert count(router, "failed_checks") == 0


def test_a_change_that_no_short_chat_shows_is_caught_by_the_engines_own_count(start, rng):
    engine = Engine()
    router, requests = start(engine), turns(rng, text(rng, 8000))
    for _ in range(8):
        router.post(CHAT, {"messages": next(requests)})
    eventually(lambda: count(router, "checks") == 2)
    engine.template = lambda messages, functions: plain(messages, functions).replace(" the ", " ")
    for _ in range(2):
        router.post(CHAT, {"messages": next(requests)})
    eventually(lambda: notices(router))


def test_a_check_holds_up_neither_its_request_nor_the_routers_exit(start, rng):
    engine, hold = Engine(), threading.Event()
    router = start(engine, "--tokenizer-timeout", "1h")
    first, second = turns(rng, text(rng, 8000), count=2)
    router.post(CHAT, {"messages": first})

    def tokenize(handler):
        if len(handler.body) < 8000:
            return engine.tokenize(handler)
        hold.set()
        handler.wait_for_hang_up()

    engine.worker.routes["/tokenize"] = tokenize
    assert router.post(CHAT, {"messages": second}).status == 200
    assert hold.wait(30) and router.stop() == 0


def test_a_check_waits_until_its_request_has_passed_the_engines_tokenizer(start, rng):
    engine = Engine()
    router = start(engine)
    for messages in turns(rng, text(rng, 8000), count=2):
        with Stream(router, CHAT, {"messages": messages}) as client:
            client.read_until(b"usage")
    eventually(lambda: count(router, "checks") == 1)
    assert [request.path for request in engine.worker.received if request.method == "POST"][-2:] == [CHAT, "/tokenize"]


@pytest.mark.parametrize("status", [400, 500])
def test_an_engine_that_refuses_short_chats_is_asked_for_whole_ones(start, rng, status):
    engine = Engine()
    engine.routes["/tokenize"] = lambda h: h.reply(status, {}) if len(h.body) < 8000 else engine.tokenize(h)
    router = start(engine)
    assert {engine.cost_of(router, {"messages": each}) for each in turns(rng, text(rng, 8000), count=8)} == {1}
    assert count(router, "failures") == 0


def test_a_trace_has_the_same_ids_however_the_tokens_were_had(start, rng, tmp_path):
    engine, trace = Engine(), tmp_path / "trace.jsonl"
    router = start(engine, "--trace-out", trace)
    for messages in turns(rng, text(rng, 8000), count=10):
        assert router.post(CHAT, {"messages": messages}).status == 200
        assert router.post("/v1/completions", {"prompt": engine.tokens({"messages": messages})}).status == 200
    assert count(router, "remembered_tokens") > 0 and router.stop() == 0
    ids = [json.loads(line)["hash_ids"] for line in trace.read_text().splitlines()]
    assert len(ids) == 20 and ids[::2] == ids[1::2]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, slice(-50, None)),
        ({"truncation_side": "right"}, slice(50)),
        ({"truncate_prompt_tokens": 10**6}, slice(None)),
    ],
)
def test_a_prompt_is_truncated_as_vllm_truncates_it(start, rng, fields, kept):
    engine = Engine()
    router = start(engine)
    for messages in turns(rng, text(rng, 8000), count=2):
        body = {"messages": messages, "truncate_prompt_tokens": 50} | fields
        assert has_tokens(router, body, engine.tokens(body)[kept])


def test_a_choice_of_tools_is_rendered_where_the_engine_can(start, rng):
    body = {"messages": next(turns(rng, "Be brief.")), "tools": tools(rng, 2), "tool_choice": "none"}
    for renders in (True, False):
        engine = Engine(renders=renders)
        router = start(engine)
        assert all(has_tokens(router, body, engine.tokens(body, is_chat=renders)) for _ in range(3))
        assert len(engine.worker.got(RENDER)) == (3 if renders else 1) and count(router, "failures") == 0


def test_sglang_is_told_all_that_its_tokenize_reads(stage, fake):
    router = stage.serve()
    worker = fake(router, engine="sglang")
    body = {"model": "m", "messages": [{"role": "assistant", "content": "a", "reasoning_content": "b"}]}
    body |= {"thinking": {"type": "disabled"}, "reasoning": {"effort": "low"}, "task": "query", "input_ids": [1, 2]}
    body |= {"tools": [{"type": "function"}], "tool_choice": "none"}
    router.post(CHAT, body | {"temperature": 0})
    assert json.loads(worker.got("/tokenize")[0].body) == body


def picture(url):
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}],
    }


def announce(events, engine, body):
    """Publishes a prompt's blocks as vLLM does."""
    tokens, features = engine.tokens(body), engine.features(body)
    images = list(zip(features["mm_hashes"]["image"], features["mm_placeholders"]["image"], strict=True))
    starts = range(0, len(tokens) - 3, 4)
    keys = [
        [[name, place["offset"] - at] for name, place in images if -IMAGE_TOKENS < place["offset"] - at < 4] or None
        for at in starts
    ]
    events.send(stored([at + 1 for at in starts], tokens[: 4 * len(starts)], extra_keys=keys))
    return 4 * len(starts)


def test_a_chat_matches_through_its_images_and_only_new_ones_are_sent(stage, fake, engines, rng):
    engine, router = Engine(renders=True), stage.serve()
    worker = fake(None, routes=engine.routes)
    events = attach(router, "w", engines(), url=worker.url)
    chat = [{"role": "system", "content": text(rng, 8000)}]
    for n in range(5):
        chat += [{"role": "assistant", "content": "I see."}] * (n > 0) + [picture(f"data:{n}")]
    held = announce(events, engine, {"messages": chat})
    eventually(lambda: scores(router, engine.tokens({"messages": chat})))

    def matched(messages):
        return router.post("/select", {"model_name": "m", "request": {"messages": messages}}).json["overlap"]["gpu"]

    for end in range(2, len(chat) + 1, 2):
        assert matched(chat[:end]) == len(engine.tokens({"messages": chat[:end]})) // 4 * 4
    assert matched([*chat, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Thanks."}]) == held
    swapped = [*chat[:5], picture("data:other"), *chat[6:]]
    assert matched(swapped) == engine.features({"messages": swapped})["mm_placeholders"]["image"][2]["offset"] // 4 * 4
    short = [request.body for request in worker.got(RENDER) if len(request.body) < 8000]
    assert any(b"data:4" in body for body in short) and not any(b"data:0" in body for body in short)

    given = {"token_ids": engine.tokens({"messages": chat}), "features": engine.features({"messages": chat})}
    given["token_ids"] += [1] * 4
    assert int(router.post("/inference/v1/generate", given).headers["x-kvatlas-cached-tokens"]) == held


def test_images_that_fail_to_load_open_no_breaker_and_are_not_fetched_with_the_routers_key(start):
    engine = Engine()
    engine.routes[RENDER] = lambda h: h.reply(500, {})
    router = start(engine, env={"KVATLAS_ENGINE_API_KEY": "key"})
    for _ in range(5):
        assert router.post(CHAT, {"messages": [picture("data:")]}, headers={"Authorization": "Bearer x"}).status == 200
    assert [request.headers["authorization"] for request in engine.worker.got(RENDER)] == ["Bearer x"] * 5
    assert engine.cost_of(router, {"messages": [{"role": "user", "content": "Hello"}]}) == 1
    assert count(router, "failures") == 0


@pytest.mark.parametrize("identifier", ["content:{}", "uuid:{}", "0123456789abcdef:content:{}", "my:lora:uuid:{}"])
def test_an_images_tag_is_no_part_of_its_hash(stage, engines, identifier):
    router = stage.serve()
    keys = [[identifier.format(f"{42:016x}ff"), 0], [identifier.format(f"{7:016x}ff"), 2]]
    attach(router, "w", engines()).send(stored([1], [1, 2, 3, 4], extra_keys=[keys]))
    query = {"model_name": "m", "block_hashes": [6295130183325757331]}
    eventually(lambda: router.post("/query_by_hash", query).json.get("scores") == {"w": {"0": 4}})


def send_and_compare(router, path, body):
    """Returns the worker and the prompt's length, if the hit was as predicted."""
    reply = router.post(path, {"model": "m"} | body, headers={"x-kvatlas-flush": "1"})
    assert reply.status == 200, reply.body
    length, hit = hit_of(reply)
    assert int(reply.headers["x-kvatlas-cached-tokens"]) == hit
    return reply.headers["x-kvatlas-worker"], length


def await_events(router, engines):
    def indexed():
        return sum(sum(worker["ranks"][0]["blocks"].values()) for worker in router.get("/workers").json)

    held = sum(engine.post("/flush").json["blocks"] for engine in engines)
    eventually(lambda: indexed() == held)


@pytest.mark.parametrize("path", APIS)
def test_each_api_has_its_hits_predicted_from_its_new_turns(stage, rng, path):
    _, router, engines = nats_fleet(stage, "a", "b", "c")
    functions, homes, total = tools(rng, 10), set(), 0
    for messages in turns(rng, text(rng, 30_000), size=200, reasoning=True, calls=2):
        home, length = send_and_compare(router, path, APIS[path](messages, functions))
        homes, total = homes | {home}, total + length
        await_events(router, engines)
    assert len(homes) == 1 and count(router, "failed_checks") == 0
    assert 0 < count(router, "engine_tokens") < total / 4


def test_a_remembered_chat_matches_on_workers_of_each_block_size(stage, rng):
    broker = stage.nats()
    router = stage.serve("--nats", broker.url, "--policy", "round-robin")
    sizes = {"a": 16, "b": 40, "c": 528}
    flags = ("--nats", broker.url, "--no-delay", "--block-size")
    engines = [stage.mock_engine(name, *flags, size) for name, size in sizes.items()]
    await_exact(router, *sizes)
    for messages in turns(rng, text(rng, 8000), count=15):
        send_and_compare(router, CHAT, APIS[CHAT](messages))
        await_events(router, engines)
    assert count(router, "remembered_tokens") > count(router, "engine_tokens")


def test_a_remembered_chat_matches_on_a_dynamo_worker_with_eagle(stage, fake, rng):
    engine = Engine()
    dynamo = Dynamo(stage, more_flags=("--tokenizer-url", fake(None, routes=engine.routes).url))
    requests = [{"messages": messages} for messages in turns(rng, text(rng, 6000), count=6)]
    tokens = engine.tokens(requests[-1])
    packed = (struct.pack("<5I", *tokens[at : at + 5]) for at in range(0, len(tokens) - 4, 4))
    blocks = [{"block_hash": n, "tokens_hash": xxh3_64_intdigest(each, 1337)} for n, each in enumerate(packed)]
    dynamo.publish({"worker_id": 7, "event": {"event_id": 0, "data": {"stored": {"blocks": blocks}}}})
    dynamo.settle()
    for body in requests:
        choice = dynamo.service.post("/select", {"model_name": "m", "request": body}).json
        own = engine.tokens(body)
        shared = len(own) - (own[-1] != tokens[len(own) - 1])  # A reply may merge with the token before it.
        assert choice["cached_tokens"] == (shared - 1) // 4 * 4
    assert count(dynamo.service, "remembered_tokens") > 0
    dynamo.client.close()


def test_a_remembered_salted_chat_explains_a_warm_workers_orphans(stage, fake, engines, rng):
    engine, router, events = Engine(), stage.serve(), engines(replay=False)
    first, second = ({"messages": each, "cache_salt": "s"} for each in turns(rng, text(rng, 6000), count=2))
    events.send(stored([1], [1, 2, 3, 4]), lost=True)
    attach(router, "w", events, url=fake(None, routes=engine.routes).url).send(stored([2], [5, 6, 7, 8]))
    eventually(lambda: scores(router, [5, 6, 7, 8]))
    for path, body in (("/select", first), ("/select_and_reserve", second)):
        assert router.post(path, {"model_name": "m", "request": body}).status == 200
    assert count(router, "remembered_tokens") > 0

    tokens = engine.tokens(second)
    old, end = len(engine.tokens(first)) // 4, len(tokens) // 4
    events.send(stored(list(range(old + 1, end + 1)), tokens[4 * old : 4 * end], parent=old))
    eventually(lambda: scores(router, tokens, cache_salt="s") == {"w": 4 * end})


def test_a_message_with_too_much_structure_for_a_short_chat_is_tokenized_whole(start):
    engine = Engine()
    router = start(engine)
    chat = [{"role": "user", "content": [{"type": "text", "text": "a "}] * 5000}]
    for _ in range(2):
        assert engine.cost_of(router, {"messages": chat}) == 1
        chat += [{"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    assert len(engine.tokenized) == 2


@pytest.mark.parametrize("flags", [[], ["--no-tokenize"]])
def test_claude_code_returns_to_its_worker_where_no_engine_renders(stage, fake, rng, flags):
    router = stage.serve(*flags)
    workers = [fake(router, name, {"/v1/messages/render": Engine().refuse}) for name in "abcd"]
    chats = [turns(rng, text(rng, 2000), count=6, reasoning=True, calls=2) for _ in range(8)]
    homes = [
        [router.post("/v1/messages", as_anthropic(messages)).headers["x-kvatlas-worker"] for messages in requests]
        for requests in zip(*chats, strict=True)
    ]
    assert len(set(homes[0])) > 1 and homes == [homes[0]] * 6
    assert all(len(worker.got("/v1/messages/render")) <= 1 for worker in workers)
    assert count(router, "failures") == count(router, "fallbacks") == 0


def test_the_worker_that_can_render_does_so_for_the_others(stage, fake):
    router = stage.serve()
    missing = [fake(router, name, {RENDER: lambda h: h.reply(404, {"detail": "Not Found"})}) for name in "abc"]
    engine = Engine(renders=True)
    fake(router, "d", engine.routes)
    for _ in range(10):
        router.post(CHAT, {"messages": [picture("data:")]})
    assert len(engine.tokenized) >= 9 and [len(worker.got(RENDER)) for worker in missing] == [1, 1, 1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", lambda tokens: {"input_ids": tokens, "text": None, "sampling_params": {"max_new_tokens": 1}}),
        ("/generate", lambda tokens: {"input_ids": [tokens, [1, 2]]}),
        ("/generate", lambda tokens: {"text": " ".join(map(str, tokens))}),
        ("/inference/v1/generate", lambda tokens: {"model": "m", "token_ids": tokens, "sampling_params": {}}),
    ],
)
def test_the_engines_own_generate_routes_are_routed_by_prefix(stage, fake, path, body):
    router = stage.serve()
    for name in "abc":
        fake(router, name)
    prompts = [list(range(n * 1000, n * 1000 + 500)) for n in range(6)]
    homes = [router.post(path, body(prompt)).headers["x-kvatlas-worker"] for prompt in prompts]
    assert len(set(homes)) > 1
    for prompt, home in reversed(list(zip(prompts, homes, strict=True))):
        reply = router.post(path, body([*prompt, 7, 8, 9]))
        assert reply.headers["x-kvatlas-worker"] == home and int(reply.headers["x-kvatlas-cached-tokens"]) >= 496


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses", "/inference/v1/generate"])
def test_the_mock_engine_streams_each_api_through_the_proxy(stage, path):
    _, router, _ = nats_fleet(stage, "w")
    body = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "token_ids": [1, 2], "max_tokens": 3}
    reply = router.post(path, body | {"stream": True})
    events = [json.loads(line[6:]) for line in reply.body.splitlines() if line.startswith(b"data: {")]
    assert (
        reply.status == 200
        and sum("choices" in each or "text" in each["type"] + str(each.get("delta")) for each in events) == 3
    )
