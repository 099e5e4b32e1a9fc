"""Mock engines that fetch prefixes from each other, on a router's orders. They check every byte of each hit."""

import json
import signal

import pytest
from harness import eventually, free_port, kvatlas
from service_api import await_exact, reserve, select, warnings, workers
from streams import metric

KEY = {"KVATLAS_FLEET_KEY": "k" * 32}
LENGTH = 2048
PERMISSIONS = """authorization { users = [
  {user: worker, password: w, permissions: {
    publish: ["kvatlas.default.events.>"%s], subscribe: ["kvatlas.default.snapshot.*"]}}
  {user: router, password: r, permissions: {
    publish: ["kvatlas.default.snapshot.*", "kvatlas.default.inbox.*", "kvatlas.default.replicas"]
    subscribe: ["kvatlas.default.events.>", "kvatlas.default.inbox.*", "kvatlas.default.replicas"]}}
]}"""


def prompt(number, length=LENGTH):
    return list(range(10000 * number, 10000 * number + length + 1))


def start_engine(stage, broker_url, name, *flags, env=KEY):
    """It computes at once, and announces no prefill rate, so the router gives a fetch the usual time."""
    flags = ("--peer-listen", f"127.0.0.1:{free_port()}", "--host-cache-tokens", 1 << 17, "--no-delay", *flags)
    return stage.mock_engine(name, "--nats", broker_url, *flags, env=env)


def start_fleet(stage, *names, router=()):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, *router)
    engines = {name: start_engine(stage, broker.url, name) for name in names}
    await_exact(service, *names)
    return broker, service, engines


def ask(server, tokens, **fields):
    body = {"model": "m", "prompt": tokens, "max_tokens": 1} | fields
    reply = server.post("/v1/completions", body, headers={"x-kvatlas-flush": "1"})
    assert reply.status == 200, reply.body
    return reply


def hit(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def held(service, name, tokens, **fields):
    found = service.post("/query", {"model_name": "m", "token_ids": tokens} | fields).json.get("instances", {})
    return found.get(name, {}).get("disk", 0)


def warm(service, engines, name, tokens, **fields):
    """Behind the router's back, so that only the index knows."""
    ask(engines[name], tokens, **fields)
    eventually(lambda: held(service, name, tokens, **fields) == len(tokens) - 1)


def drain(service, name, *flags):
    result = kvatlas("drain", name, "--url", service.url, *flags)
    assert result.returncode == 0, result.stderr


def peers_of(service, name):
    return workers(service)[name]["ranks"][0]["peers"]


def test_a_prefix_on_a_worker_that_cannot_take_the_request_is_fetched_and_shows_everywhere(stage):
    _, service, engines = start_fleet(stage, "a", "b")
    warm(service, engines, "a", prompt(1))
    drain(service, "a")
    reply = ask(service, prompt(1))
    assert reply.headers["x-kvatlas-worker"] == "b"
    assert hit(reply) == int(reply.headers["x-kvatlas-cached-tokens"]) == LENGTH

    eventually(lambda: peers_of(service, "b")["fetched_tokens"] == LENGTH == peers_of(service, "a")["lent_tokens"])
    (record,) = eventually(lambda: service.get("/requests").json)
    assert record["fetch"].items() >= {"worker_id": "a", "outcome": "complete", "tokens": LENGTH}.items()
    assert metric(service, "kvatlas_worker_fetches_total", 'outcome="complete"') == 1
    assert metric(service, "kvatlas_worker_fetch_tokens_per_second", 'worker="b"') > 0
    assert metric(engines["b"], "kvatlas_peer_fetched_blocks_total") == LENGTH // 16
    assert metric(engines["a"], "kvatlas_peer_lent_blocks_total") == LENGTH // 16
    assert "FETCHED TOKENS" in kvatlas("status", "--url", service.url).stdout
    assert warnings(service) == {}


@pytest.mark.parametrize("policy", ["round-robin", "least-loaded"])
def test_a_policy_that_ignores_prefixes_still_has_its_choice_fetch(stage, policy):
    _, service, engines = start_fleet(stage, "a", "b", "c", router=("--policy", policy))
    warm(service, engines, "a", prompt(1))
    replies = [ask(service, prompt(1)) for _ in range(12)]
    assert {hit(reply) for reply in replies} == {LENGTH}
    assert len({reply.headers["x-kvatlas-worker"] for reply in replies}) > 1


def test_once_the_link_is_timed_a_request_passes_a_busy_holder(stage):
    _, service, engines = start_fleet(stage, "a", "b")
    for number in (1, 2):
        warm(service, engines, "a", prompt(number, 8 * LENGTH))
    busy = {"model_name": "m", "worker_id": "a", "selection_id": "busy", "token_ids": prompt(9)}
    assert service.post("/reservations", busy).status == 201
    assert reserve(service, prompt(2, 8 * LENGTH), selection_id="early")["worker_id"] == "a"
    service.delete("/reservations/early")

    drain(service, "a")
    ask(service, prompt(1, 8 * LENGTH))
    drain(service, "a", "--undo")
    eventually(lambda: peers_of(service, "b")["tokens_per_s"] > 0)
    warm(service, engines, "a", prompt(3, 8 * LENGTH))
    assert service.post("/reservations", busy | {"selection_id": "more", "token_ids": prompt(8, 8192)}).status == 201
    assert select(service, prompt(3, 8 * LENGTH))["worker_id"] == "a"  # it orders nothing, so it counts on nothing
    choice = reserve(service, prompt(3, 8 * LENGTH), explain=True)
    assert (choice["worker_id"], choice["fetched_tokens"]) == ("b", 8 * LENGTH)
    assert next(each for each in choice["candidates"] if each["chosen"])["terms"]["fetch"] > 0
    eventually(lambda: held(service, "b", prompt(3, 8 * LENGTH)) == 8 * LENGTH)


def test_salts_and_adapters_keep_their_blocks_apart(stage):
    _, service, engines = start_fleet(stage, "a", "b")
    warm(service, engines, "a", prompt(1), cache_salt="alice")
    drain(service, "a")
    assert [hit(ask(service, prompt(1), cache_salt=salt)) for salt in ("bob", None, "alice")] == [0, 0, LENGTH]


@pytest.mark.parametrize(("fault", "outcome"), [(signal.SIGKILL, "unreachable"), (signal.SIGSTOP, "late")])
def test_a_dead_or_frozen_source_costs_a_recompute_and_is_then_left_alone(stage, fault, outcome):
    _, service, engines = start_fleet(stage, "a", "b", router=("--silent-after", "5m", "--forget-after", "10m"))
    for number in range(4):
        warm(service, engines, "a", prompt(number))
    drain(service, "a")
    engines["a"].signal(fault)
    for number in range(3):
        assert hit(ask(service, prompt(number))) == 0
        eventually(lambda: peers_of(service, "b")["fetches"][outcome] == number + 1)  # noqa: B023
    assert ask(service, prompt(3)).headers["x-kvatlas-cached-tokens"] == "0"
    problem = eventually(lambda: warnings(service).get("cannot_lend"))
    assert problem["worker_id"] == "a" and outcome in problem["cause"]


def test_a_worker_with_another_key_is_named_and_gets_no_orders(stage):
    broker, service, engines = start_fleet(stage, "a", "b")
    start_engine(stage, broker.url, "c", env={"KVATLAS_FLEET_KEY": "x" * 32})
    await_exact(service, "a", "b", "c")
    warm(service, engines, "a", prompt(1))
    drain(service, "a")
    drain(service, "b")
    reply = ask(service, prompt(1))
    assert (hit(reply), reply.headers["x-kvatlas-cached-tokens"]) == (0, "0")
    assert eventually(lambda: warnings(service).get("peers_differ"))["worker_id"] == "c"


def test_a_drain_hands_the_conversations_to_the_siblings(stage):
    _, service, engines = start_fleet(stage, "a", "b", "c")
    homes = [ask(service, prompt(number)).headers["x-kvatlas-worker"] for number in range(18)]
    leaving = max(engines, key=homes.count)
    for number, home in enumerate(homes):
        eventually(lambda: held(service, home, prompt(number)) == LENGTH)  # noqa: B023
    drain(service, leaving, "--wait")
    engines[leaving].kill()
    fetched = {name: peers_of(service, name)["fetched_tokens"] for name in engines}
    assert sum(fetched.values()) == homes.count(leaving) * LENGTH
    for number in range(18):
        eventually(lambda: any(held(service, name, prompt(number)) for name in set(engines) - {leaving}))  # noqa: B023
    assert {hit(ask(service, prompt(number, LENGTH + 100))) for number in range(18)} == {LENGTH}


def test_a_newcomer_gets_the_hot_prefixes_and_no_others(stage):
    broker, service, _ = start_fleet(stage, "a")
    for number in range(2, 10):
        ask(service, prompt(1)[:-1] + prompt(number, 256))
    newcomer = start_engine(stage, broker.url, "b")
    eventually(lambda: held(service, "b", prompt(1)) == LENGTH)
    assert hit(ask(newcomer, prompt(1)[:-1] + prompt(2, 256))) == LENGTH


@pytest.mark.parametrize("replies_allowed", [True, False])
def test_the_documented_permissions_are_enough_and_status_names_a_missing_one(stage, tmp_path, replies_allowed):
    config = tmp_path / "nats.conf"
    config.write_text(PERMISSIONS % (', "kvatlas.default.inbox.*"' if replies_allowed else ""))
    broker = stage.nats("-c", config)
    service = stage.serve("--nats", broker.url.replace("//", "//router:r@"))
    eventually(lambda: service.get("/status").json["brokers"][0]["connected"])
    engines = {name: start_engine(stage, broker.url.replace("//", "//worker:w@"), name) for name in "ab"}
    await_exact(service, "a", "b")
    drain(service, "a")
    if replies_allowed:
        warm(service, engines, "a", prompt(1))
        assert hit(ask(service, prompt(1))) == LENGTH
        return
    for number in range(3):
        warm(service, engines, "a", prompt(number))
        ask(service, prompt(number))
        eventually(lambda: peers_of(service, "b")["fetches"]["unanswered"] == number + 1)  # noqa: B023
    assert "kvatlas.NAMESPACE.inbox.*" in eventually(lambda: warnings(service).get("cannot_fetch"))["remedy"]


def test_a_shadow_router_orders_nothing(stage):
    _, service, engines = start_fleet(stage, "a", "b", router=("--shadow",))
    warm(service, engines, "a", prompt(1))
    drain(service, "a")
    assert json.loads(ask(service, prompt(1)).body)["cached_tokens"] == 0


@pytest.mark.parametrize(
    ("flags", "key", "message"),
    [
        (("--host-cache-tokens", 64), "short", "KVATLAS_FLEET_KEY"),
        (("--host-cache-tokens", 64), "", "KVATLAS_FLEET_KEY"),
        ((), "k" * 32, "--host-cache-tokens"),
    ],
)
def test_peers_need_a_long_key_and_a_tier(flags, key, message):
    common = ("--listen", "127.0.0.1:0", "--worker", "w", "--model", "m", "--peer-listen", "127.0.0.1:0")
    result = kvatlas("mock-engine", *common, *flags, env={"KVATLAS_FLEET_KEY": key})
    assert result.returncode == 2 and message in result.stderr and "short" not in result.stderr
