"""A router that starts after its engines learns their caches from the prompts that it sends there."""

import json

import pytest
from fake_engine import CLEARED, A, B, C, D, Watched, removed, start_relay, stored
from fake_worker import fake  # noqa: F401
from harness import eventually
from service_api import reserve, select, warnings

E, F = [50, 51, 52, 53], [60, 61, 62, 63]
SYSTEM, SYSTEM_END = A + B, 2


class WarmWorker(Watched):
    """Its engine stored the system prompt, as blocks 1 and 2, before anything listened."""

    def __init__(self, stage, engine, relayed):
        self.stage, self.engine, self.names = stage, engine, iter(range(1000, 2000))
        engine.send(stored([1, SYSTEM_END], SYSTEM), lost=True)
        if relayed:
            self.broker = stage.nats()
            super().__init__(stage.serve("--nats", self.broker.url))
            self.relay = start_relay(stage, self.broker, engine)
        else:
            super().__init__(stage.serve())
            self.register(engine)
        engine.await_subscriber()
        eventually(lambda: self.status().get("connected"))

    def serve(self, prompt, *events, **fields):
        """Reserves a prompt, and has the engine answer it with these events."""
        reserve(self.service, prompt, selection_id="r", **fields)
        self.engine.send(*events)
        self.settle()
        assert self.service.delete("/reservations/r").status == 200

    def settle(self):
        """Returns when the router has applied every event so far."""
        name = next(self.names)
        self.engine.send(stored([name], [name] * 4))
        self.until([name] * 4, 4)


@pytest.fixture(params=["direct", "relayed"])
def worker(request, stage, engines):
    return WarmWorker(stage, engines(replay=False), request.param == "relayed")


def test_one_routed_prompt_reveals_the_system_prompt_for_every_later_chat(worker):
    worker.serve(SYSTEM + C + [7], stored([3], C, parent=SYSTEM_END))
    worker.until(SYSTEM + C, 12, "partial")
    worker.engine.send(stored([4], D, parent=3), stored([5], E, parent=SYSTEM_END))
    worker.until(SYSTEM + E, 12)
    assert (worker.score(SYSTEM + C + D), worker.score(A + F)) == (16, 4)
    assert warnings(worker.service) == {}


def test_orphans_from_before_are_attached_too_and_are_no_warning(worker):
    worker.engine.send(stored([5], E, parent=SYSTEM_END))
    worker.settle()
    assert warnings(worker.service) == {}
    worker.serve(SYSTEM + C, stored([3], C, parent=SYSTEM_END))
    worker.until(SYSTEM + E, 12)


@pytest.mark.parametrize("evidence_goes", [removed(3), removed(SYSTEM_END), CLEARED])
def test_inferred_blocks_go_when_the_evidence_goes(worker, evidence_goes):
    worker.serve(SYSTEM + C, stored([3], C, parent=SYSTEM_END))
    worker.until(SYSTEM, 8)
    worker.engine.send(evidence_goes)
    worker.until(SYSTEM, 0)


def test_a_salted_orphan_takes_its_salt_from_the_prompt(worker):
    worker.serve(SYSTEM + C, stored([3], C, parent=SYSTEM_END), cache_salt="s")
    eventually(lambda: worker.score(SYSTEM + C, cache_salt="s") == 12)
    worker.engine.send(stored([4], D, parent=3), stored([5], E, parent=SYSTEM_END))
    worker.settle()
    assert [worker.score(SYSTEM + tail, cache_salt="s") for tail in (C + D, E)] == [16, 12]
    assert (worker.score(SYSTEM + C), worker.score(SYSTEM + C, cache_salt="t")) == (0, 0)


def test_nothing_is_inferred_when_prompts_of_two_salts_fit(worker):
    for salt in "st":
        reserve(worker.service, SYSTEM + C, cache_salt=salt)
    worker.engine.send(stored([3], C, parent=SYSTEM_END), stored([13], C, parent=12))
    worker.settle()
    eventually(lambda: [worker.score(SYSTEM + C, cache_salt=salt) for salt in ("s", "t", "")] == [0, 0, 0])


def test_a_prompt_that_was_only_asked_about_explains_nothing(worker):
    select(worker.service, SYSTEM + C)
    worker.engine.send(stored([3], C, parent=SYSTEM_END))
    worker.settle()
    assert worker.score(SYSTEM) == 0


def test_a_strangers_prompt_with_the_same_ending_leaves_no_false_hit(worker):
    reserve(worker.service, F + C)
    worker.engine.send(stored([3, 4], C + D, parent=SYSTEM_END))
    worker.engine.send(stored([21, 22], F + C))
    worker.settle()
    eventually(lambda: worker.score(F + C + D) <= 8)


def test_what_a_relay_has_learnt_survives_its_restart_and_serves_every_replica(stage, engines):
    worker = WarmWorker(stage, engines(replay=False), relayed=True)
    worker.serve(SYSTEM + C, stored([3], C, parent=SYSTEM_END))
    worker.until(SYSTEM + C, 12)
    Watched(stage.serve("--nats", worker.broker.url)).until(SYSTEM + C, 12, "partial")

    assert worker.relay.stop() == 0
    worker.until(SYSTEM + C, 0)
    worker.relay.start()
    worker.engine.await_subscriber().send(stored([4], D, parent=3))
    worker.until(SYSTEM + C + D, 16)
    worker.engine.send(removed(4), removed(3))
    worker.until(SYSTEM, 0)


def answering(engine, replies):
    """A route that sends the next events from the list, and then reports the next hit."""

    def answer(handler):
        events, cached_tokens = replies.pop(0)
        engine.send(*events)
        usage = {"prompt_tokens": len(json.loads(handler.body)["prompt"]), "completion_tokens": 1}
        handler.reply(
            200, {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}}
        )

    return {"/v1/completions": answer}


def complete(router, prompt):
    reply = router.post("/v1/completions", {"model": "m", "prompt": prompt, "max_tokens": 1})
    assert reply.status == 200, reply.body
    return reply.headers["x-kvatlas-worker"]


def test_a_hit_that_falls_short_withdraws_the_inference(stage, engines, fake):  # noqa: F811
    engine, router = engines(replay=False), stage.serve()
    engine.send(lost=True)
    server = fake(None, routes=answering(engine, [([stored([3], C, parent=SYSTEM_END)], 8), ([], 4)]))
    worker = Watched(router).register(engine, url=server.url)
    engine.await_subscriber()
    eventually(lambda: worker.status()["connected"])
    complete(router, SYSTEM + C + [7])
    worker.until(SYSTEM + C, 12)
    complete(router, SYSTEM + D + [7])
    worker.until(SYSTEM + C, 0)


def test_chats_return_to_their_workers_when_nothing_can_be_learnt(stage, engines, fake):  # noqa: F811
    """Every store is an orphan that fits no prompt, and the first of them reveals an unusual block size."""
    router, names = stage.serve(), iter(range(100, 1000))

    def start(name):
        engine = engines(replay=False)
        engine.send(lost=True)

        def answer(handler):
            engine.send(stored([next(names)], [9] * 12, parent=1, block_size=12))
            handler.reply(200, {"choices": []})

        worker = Watched(router, name).register(engine, url=fake(None, routes={"/v1/completions": answer}).url)
        engine.await_subscriber()
        return worker

    workers = [start(name) for name in "abcd"]
    chats = [SYSTEM + [1000 + chat] * 200 for chat in range(8)]
    homes = [complete(router, chat) for chat in chats]
    assert len(set(homes)) > 1
    eventually(lambda: all(worker.status()["orphan_blocks"] for worker in workers if worker.worker in homes))
    for turn in range(1, 4):
        assert [complete(router, chat + [turn] * 40 * turn) for chat in chats] == homes
