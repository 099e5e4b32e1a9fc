"""Ranks, aliases, adapters and context lengths, as each engine understands them."""

import pytest
from fake_worker import register
from harness import eventually

COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"
RANK = "x-data-parallel-rank"


def lists(*names, adapters=(), owner="vllm", length=32768):
    cards = [{"id": name, "root": "/weights", "owned_by": owner, "max_model_len": length} for name in names]
    cards += [{"id": name, "root": f"/{name}", "owned_by": owner, "parent": names[0]} for name in adapters]
    return {"/v1/models": lambda h: h.reply(200, {"data": cards})}


def wait_for_lists(router):
    eventually(lambda: all(worker["adapters"] is not None for worker in router.get("/workers").json))


def ask(router, tokens=100, **fields):
    reply = router.post(COMPLETIONS, {"model": "m", "prompt": list(range(tokens))} | fields)
    assert reply.status == 200, reply.body
    return reply.headers["x-kvatlas-worker"], int(reply.headers["x-kvatlas-cached-tokens"])


@pytest.mark.parametrize(
    ("owner", "second"), [("vllm", ["0", "1"]), ("sglang", ["2", "3"]), ("vllm-frontend-rs", ["2", "3"])]
)
def test_the_rank_header_counts_as_the_engine_does(stage, fake, owner, second):
    router = stage.serve("--policy", "round-robin")
    nodes = [fake(None, routes=lists("m", owner=owner)) for _ in range(2)]
    for rank in range(4):
        register(router, "w", nodes[rank // 2].url + "/v1" * (rank % 2), dp_rank=rank)
    wait_for_lists(router)
    for _ in range(4):
        ask(router)
    assert [[request.headers[RANK] for request in node.got(COMPLETIONS)] for node in nodes] == [["0", "1"], second]


def test_a_server_that_is_known_by_its_url_alone_balances_its_own_ranks(stage, fake):
    router = stage.serve()
    worker = fake(router)
    router.post(COMPLETIONS, {"prompt": [1]}, headers={RANK: "3"})
    assert worker.got(COMPLETIONS)[0].headers[RANK] is None


def test_every_name_of_a_model_works_shares_its_cache_and_is_listed(stage, fake):
    router = stage.serve()
    fake(router, "old", lists("m"))
    fake(router, "new", lists("m", "m-latest"))
    wait_for_lists(router)
    assert ask(router, model="m-latest") == ("new", 0)
    assert ask(router, model="m") == ("new", 96)
    assert [card["id"] for card in router.get("/v1/models").json["data"]] == ["m", "m-latest"]


def test_sglang_selects_an_adapter_by_suffix_or_by_path_and_not_by_its_bare_name(stage, fake):
    router = stage.serve("--policy", "round-robin")
    fake(router, "plain", lists("m", owner="sglang"))
    fake(router, "tuned", lists("m", adapters=["sql"], owner="sglang"))
    wait_for_lists(router)
    assert ask(router, model="m:sql") == ("tuned", 0)
    assert ask(router, lora_path="sql") == ask(router, lora_path=["sql"]) == ask(router, model="m:sql") == ("tuned", 96)
    assert {ask(router, model="sql") for _ in range(2)} == {("plain", 0), ("tuned", 0)}
    assert router.post(COMPLETIONS, {"model": "m:other", "prompt": [1]}).status == 404


def test_vllm_knows_neither_of_sglangs_forms(stage, fake):
    router = stage.serve()
    fake(router, routes=lists("m", adapters=["sql"]))
    wait_for_lists(router)
    assert router.post(COMPLETIONS, {"model": "m:sql", "prompt": [1]}).status == 404
    assert [ask(router), ask(router, lora_path="sql"), ask(router, model="sql")] == [("w", 0), ("w", 96), ("w", 0)]


def test_a_request_goes_where_its_prompt_and_reply_fit(stage, fake):
    router = stage.serve("--policy", "round-robin")
    fake(router, "short", lists("m", length=1024))
    fake(router, "long", lists("m"))
    wait_for_lists(router)
    assert (
        {ask(router, 3000)[0] for _ in range(4)} == {ask(router, 900, max_tokens=200)[0] for _ in range(4)} == {"long"}
    )
    assert {ask(router, 900)[0] for _ in range(4)} == {"short", "long"}
    assert ask(router, 40_000)  # it fits nowhere, so an engine words the error


def test_a_worker_that_serves_another_model_is_named_and_avoided(stage, fake):
    router = stage.serve("--policy", "round-robin")
    fake(router, "a", lists("other") | {"/tokenize": lambda h: h.reply(404, {})})
    wait_for_lists(router)
    router.post(COMPLETIONS, {"model": "m", "prompt": "text"})
    (warning,) = [problem for problem in router.get("/status").json["problems"] if problem["severity"] == "warning"]
    assert (warning["code"], warning["worker_id"]) == ("wrong_model", "a")
    assert 'serves "other", not "m"' in warning["cause"]
    fake(router, "b", lists("m"))
    assert {ask(router)[0] for _ in range(4)} == {"b"}


def test_workers_that_differ_only_in_their_paths_fail_apart(stage, fake):
    router = stage.serve("--policy", "round-robin")
    broken = {f"/a{path}": lambda h: h.reply(500, {}) for path in ("/tokenize", COMPLETIONS)}
    gateway = fake(None, routes=broken | {"/b/tokenize": lambda h: h.reply(200, {"tokens": [1, 2]})})
    for name in "ab":
        register(router, name, f"{gateway.url}/{name}")
    for _ in range(10):
        assert router.post(COMPLETIONS, {"model": "m", "prompt": "text"}).headers["x-kvatlas-worker"] == "b"
    assert len(gateway.got("/b/tokenize")) == 10


def test_a_stored_response_is_found_from_a_replica_that_did_not_see_it_made(stage, fake):
    def answers_as(name):
        def answer(handler):
            known = b"previous" not in handler.body or f"resp_{name}".encode() in handler.body
            handler.reply(200 if known else 404, {"id": f"resp_{name}"})

        return {RESPONSES: answer} | {
            f"{RESPONSES}/resp_{n}": lambda h, n=n: h.reply(200 if n == name else 404, {}) for n in "abcdez"
        }

    router = stage.serve("--max-retries", 0)
    for name in "abcde":
        fake(router, name, answers_as(name))
    for name in "abcde":
        assert router.get(f"{RESPONSES}/resp_{name}").headers["x-kvatlas-worker"] == name
    other = stage.serve("--max-retries", 0)
    for worker in router.get("/workers").json:
        register(other, worker["worker_id"], worker["url"])
    for name in "abcde":
        reply = other.post(RESPONSES, {"model": "m", "input": "a", "previous_response_id": f"resp_{name}"})
        assert (reply.status, reply.headers["x-kvatlas-worker"]) == (200, name)
    for _ in range(20):
        assert other.get(f"{RESPONSES}/resp_z").status == 404
    assert all(worker["ranks"][0]["in_service"] for worker in other.get("/workers").json)
