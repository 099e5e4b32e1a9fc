"""The relay polls TensorRT-LLM's events, and the proxy takes its tokens from the render routes."""

import json

import pytest
from fake_engine import A, B, C, D, Watched
from fake_trtllm import FakeTrtllm, block, created, moved, removed, stored
from harness import KVATLAS, eventually, kvatlas
from service_api import warnings

BIG = 2**64 - 1


class Polled(Watched):
    def __init__(self, stage, engine):
        broker = stage.nats()
        super().__init__(stage.serve("--nats", broker.url))
        self.engine = engine
        flags = ("--nats", broker.url, "--worker", "w", "--model", "m", "--engine", "trtllm", "--url", engine.url)
        self.relay = stage.start(KVATLAS, "relay", *flags, env={"XDG_STATE_HOME": str(stage.folder / "state")})

    def until_tiers(self, tokens, tiers, **fields):
        eventually(lambda: self.tiers(tokens, **fields) == tiers)


@pytest.fixture
def worker(stage):
    engine = FakeTrtllm()
    yield Polled(stage, engine)
    engine.close()


def test_blocks_move_between_tiers_and_a_partial_block_is_left_out(worker):
    worker.engine.send(created(10, 20), stored(block(BIG, A), block(2, B), block(3, C[:2])))
    worker.until(A + B + C, 8, "exact")
    worker.engine.send(moved(3, 0, 1), moved(2, 0, 1), moved(BIG, 0, 0) | {"cache_level": None})
    worker.until_tiers(A + B, (4, 8, 8))
    worker.engine.send(moved(2, 1, 0), stored(block("ab", C), block(5, D, level=1), parent=2))
    worker.until_tiers(A + B + C + D, (12, 16, 16))
    worker.engine.send(removed(5, "ab", 3))
    worker.until_tiers(A + B + C + D, (8, 8, 8))
    assert worker.status()["blocks"] == {"gpu": 2, "cpu": 0, "disk": 0} and not worker.problems()


def test_salts_adapters_images_and_prompt_tables_keep_blocks_apart(worker):
    tuned = block(6, D)
    tuned["tokens"][1]["token_extra_id"] = 7
    worker.engine.send(
        created(10, 0),
        stored(block(1, A, cache_salt="s")),
        stored(block(2, B), lora_name="fr"),
        stored(block(3, C, mm_keys=[{"type": "mm_key", "hash": "ab" * 32, "start_offset": 0}])),
        stored(tuned),
        stored(block(4, B), parent=1, cache_salt="s"),
    )
    eventually(lambda: worker.score(A + B, cache_salt="s") == 8)
    assert [worker.score(tokens) for tokens in (A, B, C, D)] == [0] * 4 and worker.score(B, lora_name="fr") == 4


def test_only_the_largest_window_is_followed_even_if_a_restart_shrinks_it(worker):
    engine = worker.engine
    engine.send(created(10, 0), window=128)
    engine.send(created(10, 0), stored(block(1, A)))
    engine.send(removed(1), stored(block(2, B)), window=128)
    engine.send(stored(block(3, C)))
    worker.until(C, 4, "exact")
    assert (worker.score(A), worker.score(B)) == (4, 0)
    engine.restart()
    engine.send(created(10, 0), stored(block(4, D)), window=512)
    worker.until(D, 4, "exact")
    assert worker.score(A) == 0


def test_a_gap_forgets_the_blocks_and_a_restart_makes_the_mirror_exact_again(worker):
    engine = worker.engine
    engine.send(created(10, 0), stored(block(1, A)))
    worker.until(A, 4, "exact")
    engine.send(removed(1), lost=True)
    engine.send(stored(block(2, B)))
    worker.until(B, 4, "partial")
    assert worker.score(A) == 0
    engine.restart()
    engine.send(created(10, 0), stored(block(3, C)))
    worker.until(C, 4, "exact")
    assert worker.score(B) == 0


def test_each_rank_is_a_source_with_ids_of_its_own(worker):
    worker.engine.send(created(10, 0), stored(block(1, A)), rank=1)
    worker.engine.send(created(10, 0), stored(block(1, A), block(2, B)), rank=0)
    eventually(lambda: worker.match(A + B).get("dp") == {"0": 8, "1": 4})
    worker.engine.send(removed(9), rank=1, lost=True)
    worker.engine.send(stored(block(3, C)), rank=1)
    eventually(lambda: [rank["state"] for rank in worker.ranks()] == ["exact", "partial"])
    assert worker.score(A + B) == 8


def test_a_restarted_relay_goes_on_from_its_checkpoint(worker):
    worker.engine.send(created(10, 20), stored(block(1, A), block(2, B)), moved(2, 0, 1))
    worker.until_tiers(A + B, (4, 8, 8))
    assert worker.relay.stop() == 0
    worker.engine.send(removed(2), stored(block(3, C), parent=1))
    worker.relay.start()
    worker.until(A + C, 8)
    assert worker.score(A + B) == 4


@pytest.mark.parametrize(("answer", "words"), [((404, {}), "status is 404"), ((200, {"a": 1}), "not a JSON list")])
def test_a_reply_that_is_no_list_of_events_is_named_until_it_mends(worker, answer, words):
    worker.engine.answers = answer
    eventually(lambda: words in json.dumps(warnings(worker.service)))
    worker.engine.answers = None
    worker.engine.send(created(10, 0), {"type": "new"}, {"type": "stored", "blocks": [{}]}, stored(block(1, A)))
    worker.until(A, 4, "partial")
    assert words not in json.dumps(warnings(worker.service))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--engine", "trtllm"], "--endpoint is required"),
        (["--url", "http://127.0.0.1:1"], "--endpoint is required"),
        (["--engine", "trtllm", "--url", "http://127.0.0.1:1", "--bind"], "need --endpoint"),
    ],
)
def test_the_relay_refuses_to_poll_what_it_cannot(stage, flags, words):
    result = kvatlas("relay", "--nats", stage.nats().url, "--worker", "w", "--model", "m", "--no-checkpoint", *flags)
    assert result.returncode == 2 and words in result.stderr


def renders(handler):
    """As the real routes do, it refuses a field that it does not know."""
    body = json.loads(handler.body)
    if set(body) - {"model", "prompt", "messages", "max_tokens", "add_generation_prompt"}:
        return handler.reply(400, {"message": "extra inputs are not permitted"})
    rendered = {"schema_version": 1, "token_ids": A + B + [9], "request": body}
    return handler.reply(200, rendered if "messages" in body else [rendered])


ANSWERS = {
    "/v1/models": lambda handler: handler.reply(200, {"data": [{"id": "m", "owned_by": "tensorrt_llm"}]}),
    "/v1/completions": lambda handler: handler.reply(200, {"choices": []}),
    "/v1/chat/completions": lambda handler: handler.reply(200, {"choices": []}),
}
REQUESTS = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}


@pytest.mark.parametrize("has_routes", [True, False])
def test_tokens_come_from_the_render_routes_or_a_notice_says_how_to_turn_them_on(stage, has_routes):
    missing = lambda handler: handler.reply(404, {"detail": "Not Found"})  # noqa: E731
    routes = {f"{path}/render": renders if has_routes else missing for path in REQUESTS}
    engine = FakeTrtllm(ANSWERS | routes | {"/tokenize": missing})
    worker = Polled(stage, engine)
    engine.send(created(10, 0), stored(block(1, A), block(2, B)))
    worker.until(A + B, 8, "exact")

    def has_tried_rendering():
        worker.service.post("/v1/completions", {"model": "m", "prompt": "Hi"})
        return engine.server.got("/v1/completions/render")

    eventually(has_tried_rendering)
    asked = len(engine.server.got("/tokenize"))
    for path, body in [*REQUESTS.items()] * 6:
        reply = worker.service.post(path, body | {"model": "m", "max_tokens": 2})
        assert reply.status == 200 and (reply.headers["x-kvatlas-cached-tokens"] == "8") == has_routes
    notices = [
        each["remedy"] for each in worker.service.get("/status").json["problems"] if each["code"] == "render_route_off"
    ]
    assert notices == ([] if has_routes else ["Start TensorRT-LLM with TRTLLM_ENABLE_RENDER_ENDPOINTS=1"])
    assert warnings(worker.service) == {} and len(engine.server.got("/tokenize")) == asked
    engine.close()
