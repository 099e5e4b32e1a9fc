"""The proxy pairs prefill and decode workers, in vLLM's way and in SGLang's."""

import json
import threading

import pytest
from harness import eventually
from service_api import active, select, warnings, workers
from streams import Stream, metric

PATH = "/v1/completions"
BODY = {"model": "m", "prompt": list(range(400)), "max_tokens": 9, "min_tokens": 2, "temperature": 0.5}
HANDOFF = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]], "a_later_field": {"x": None}}
USAGE = {"prompt_tokens": 400, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}


def prefills(handler):
    handler.reply(200, {"choices": [{"text": "discard"}], "usage": USAGE, "kv_transfer_params": HANDOFF})


def decodes(handler):
    handler.reply(200, {"choices": [{"text": "answer"}], "usage": USAGE})


def fails(status):
    return lambda handler: handler.reply(status, {"error": {"message": "no"}})


def dies(handler):
    handler.hang_up()


def in_turn(*behaviours):
    """The last one repeats."""
    left = list(behaviours)
    return lambda handler: (left.pop(0) if len(left) > 1 else left[0])(handler)


class Hang:
    """Answers nothing, as an engine does while it waits for its partner."""

    def __init__(self):
        self.began, self.closed = threading.Event(), threading.Event()

    def __call__(self, handler):
        self.began.set()
        handler.wait_for_hang_up()
        self.closed.set()

    def then(self, behaviour):
        return lambda handler: self.began.wait(30) and behaviour(handler)


class Fleet:
    def __init__(self, stage, start, engine, prefill, decode, path=PATH, **fields):
        self.service, self.path = stage.serve("--no-tokenize"), path
        self.prefill = [
            start(self.service, f"p{n}", {path: each}, role="prefill", engine=engine, **fields)
            for n, each in enumerate(prefill)
        ]
        self.decode = [
            start(self.service, f"d{n}", {path: each}, role="decode", engine=engine) for n, each in enumerate(decode)
        ]

    def ask(self, body=BODY, **options):
        return self.service.post(self.path, body, **options)

    def bodies(self, group):
        return [json.loads(request.body) for worker in group for request in worker.got(self.path)]

    def is_idle(self):
        loads = self.service.get("/loads").json
        return not any(load["active_requests"] or load["active_prefill_tokens"] for load in loads)


@pytest.fixture
def fleet(stage, fake):
    made = []

    def make(*arguments, **options):
        made.append(Fleet(stage, fake, *arguments, **options))
        return made[-1]

    yield make
    for each in made:
        eventually(each.is_idle)  # on every path


def test_vllm_prefills_first_and_the_decode_worker_gets_the_handoff_whole(fleet):
    pair = fleet("vllm", [prefills], [decodes])
    body = BODY | {"stream": True, "stream_options": {"include_usage": True}, "kv_transfer_params": None}
    reply = pair.ask(body)
    assert reply.json["choices"][0]["text"] == "answer"
    assert (reply.headers["x-kvatlas-prefill-worker"], reply.headers["x-kvatlas-worker"]) == ("p0", "d0")
    kept = {name: BODY[name] for name in ("model", "prompt", "temperature")}
    asked = {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
    assert pair.bodies(pair.prefill) == [kept | asked]
    assert pair.bodies(pair.decode) == [body | {"kv_transfer_params": HANDOFF}]

    (record,) = eventually(lambda: pair.service.get("/requests").json)
    assert (record["prefill"]["worker_id"], record["worker_id"]) == ("p0", "d0")
    assert metric(pair.service, "kvatlas_prompt_tokens_total") == 400
    assert workers(pair.service)["p0"]["role"] == "prefill"


@pytest.mark.parametrize(
    ("path", "prompt", "limit", "sent"),
    [
        ("/v1/chat/completions", "messages", "max_completion_tokens", "max_tokens"),
        ("/v1/messages", "messages", "max_tokens", "max_tokens"),
        ("/v1/responses", "input", "max_output_tokens", "max_output_tokens"),
    ],
)
def test_each_api_asks_the_prefill_worker_for_one_token(fleet, path, prompt, limit, sent):
    pair = fleet("vllm", [prefills], [decodes], path=path)
    assert pair.ask({"model": "m", prompt: [{"role": "user", "content": "hi"}], limit: 9}).status == 200
    (first,), (second,) = pair.bodies(pair.prefill), pair.bodies(pair.decode)
    assert {name: value for name, value in first.items() if name.endswith("_tokens")} == {sent: 1}
    assert second[limit] == 9 and second["kv_transfer_params"] == HANDOFF


def test_prefill_goes_by_prefix_and_a_decode_worker_that_has_the_prompt_needs_none(fleet):
    pair = fleet("vllm", [prefills] * 3, [decodes] * 3)
    first = pair.ask()
    longer = pair.ask(BODY | {"prompt": list(range(900))})
    assert longer.headers["x-kvatlas-prefill-worker"] == first.headers["x-kvatlas-prefill-worker"]
    assert longer.headers["x-kvatlas-cached-tokens"] == "400"
    nearly = pair.ask(BODY | {"prompt": list(range(920))})
    assert nearly.headers["x-kvatlas-worker"] == longer.headers["x-kvatlas-worker"]
    assert "x-kvatlas-prefill-worker" not in nearly.headers and len(pair.bodies(pair.prefill)) == 2


@pytest.mark.parametrize("change", [{"n": 2}, {"prompt": ["one", "two"]}])
def test_what_one_handoff_cannot_serve_goes_straight_to_the_decode_worker(fleet, change):
    pair = fleet("vllm", [prefills], [decodes])
    assert pair.ask(BODY | change).status == 200
    assert (pair.bodies(pair.prefill), pair.bodies(pair.decode)) == ([], [BODY | change])


@pytest.mark.parametrize("fault", [dies, fails(500), fails(503)])
def test_a_failed_prefill_moves_to_another_prefill_worker(fleet, fault):
    shared = in_turn(fault, prefills)
    pair = fleet("vllm", [shared, shared], [decodes])
    assert pair.ask().status == 200
    assert [len(worker.got(PATH)) for worker in pair.prefill] == [1, 1]
    assert pair.bodies(pair.decode)[0]["kv_transfer_params"] == HANDOFF
    (record,) = eventually(lambda: pair.service.get("/requests").json)
    assert [attempt["retried"] for attempt in record["failed_attempts"]] == [True]


@pytest.mark.parametrize("prefill", [[], [dies], [fails(500)], [fails(400)], [decodes]])
def test_without_a_handoff_the_decode_worker_serves_alone(fleet, prefill):
    pair = fleet("vllm", prefill, [decodes])
    reply = pair.ask()
    assert reply.status == 200 and "x-kvatlas-prefill-worker" not in reply.headers
    assert pair.bodies(pair.decode) == [BODY]
    if not prefill:
        assert "no prefill worker" in eventually(lambda: warnings(pair.service).get("role_missing"))["cause"]


def test_without_a_decode_worker_the_prefill_worker_serves_alone(fleet):
    pair = fleet("vllm", [decodes], [])
    assert pair.ask().status == 200 and pair.bodies(pair.prefill) == [BODY]


def test_a_decode_worker_that_cannot_read_the_kv_gets_the_request_without_it_and_no_blame(fleet):
    shared = in_turn(fails(500), decodes)
    pair = fleet("vllm", [prefills], [shared, shared])
    assert pair.ask().status == 200
    assert sorted(len(worker.got(PATH)) for worker in pair.decode) == [0, 2]
    assert ["kv_transfer_params" in body for body in pair.bodies(pair.decode)] == [True, False]
    assert metric(pair.service, "kvatlas_worker_errors_total") == 0


def test_after_a_decode_worker_dies_the_request_starts_again_with_a_new_handoff(fleet):
    second = {"kv_transfer_params": {"second": True}}
    shared = in_turn(dies, decodes)
    pair = fleet("vllm", [in_turn(prefills, lambda handler: handler.reply(200, second))], [shared, shared])
    assert pair.ask().status == 200
    handoffs = [body["kv_transfer_params"] for body in pair.bodies(pair.decode)]
    assert len(handoffs) == 2 and HANDOFF in handoffs and {"second": True} in handoffs


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_decode_workers_refusal_is_relayed(fleet, engine):
    reply = fleet(engine, [prefills], [fails(400)]).ask()
    assert (reply.status, reply.json) == (400, {"error": {"message": "no"}})


@pytest.mark.parametrize(("engine", "waiting"), [("vllm", "p"), ("vllm", "d"), ("sglang", "pd")])
def test_a_client_that_leaves_closes_every_connection(fleet, engine, waiting):
    hangs = {part: Hang() for part in waiting}
    pair = fleet(engine, [hangs.get("p", prefills)], [hangs.get("d", decodes)])
    with Stream(pair.service, PATH, BODY):
        assert all(hang.began.wait(30) for hang in hangs.values())
        assert active(pair.service)["d0"] == 1
    assert all(hang.closed.wait(30) for hang in hangs.values())
    assert len(pair.bodies(pair.decode)) == ("d" in waiting)


@pytest.mark.parametrize(
    ("change", "headers"),
    [({"kv_transfer_params": HANDOFF}, {}), ({"bootstrap_room": 1}, {}), ({}, {"x-override-bootstrap-room": "1"})],
)
def test_a_clients_own_transfer_is_refused(fleet, change, headers):
    pair = fleet("vllm", [prefills], [decodes])
    reply = pair.ask(BODY | change, headers=headers)
    assert reply.status == 400 and b"pairs prefill and decode" in reply.body
    assert pair.bodies(pair.prefill + pair.decode) == []


def test_sglang_gets_one_body_at_both_workers_at_once(fleet):
    both = threading.Barrier(2)
    pair = fleet(
        "sglang",
        [lambda handler: (both.wait(30), prefills(handler))],
        [lambda handler: (both.wait(30), decodes(handler))],
        bootstrap_port=9001,
    )
    for _ in range(2):  # it cannot serve alone, even a prompt that it has
        assert pair.ask().json["choices"][0]["text"] == "answer"
        eventually(pair.is_idle)
    first, second = pair.bodies(pair.prefill)
    assert [first, second] == pair.bodies(pair.decode)
    assert first == BODY | {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": 9001,
        "bootstrap_room": first["bootstrap_room"],
    }
    assert 0 <= first["bootstrap_room"] < 2**63 and first["bootstrap_room"] != second["bootstrap_room"]
    assert metric(pair.service, "kvatlas_prompt_tokens_total") == 800


def test_sglang_is_told_the_prefill_workers_rank(fleet):
    pair = fleet("sglang", [prefills], [decodes], dp_rank=3)
    again = {"instance_id": "p0", "model_name": "m", "url": pair.prefill[0].url, "engine": "sglang", "role": "prefill"}
    assert pair.service.post("/register", again | {"dp_rank": 4, "block_size": 16}).status == 201
    assert pair.ask().status == 200
    (request,) = eventually(lambda: pair.prefill[0].got(PATH))
    assert pair.bodies(pair.decode)[0]["disagg_prefill_dp_rank"] == int(request.headers["x-data-parallel-rank"])


@pytest.mark.parametrize("failing", ["prefill", "decode"])
@pytest.mark.parametrize("fault", [dies, fails(500)])
def test_when_one_sglang_worker_fails_the_other_is_closed_and_they_meet_in_a_new_room(fleet, failing, fault):
    hang, met = Hang(), threading.Barrier(2, timeout=30)

    def meets(behaviour):
        return lambda handler: (met.wait(), behaviour(handler))

    prefill = in_turn(hang.then(fault) if failing == "prefill" else hang, meets(prefills))
    decode = in_turn(hang.then(fault) if failing == "decode" else hang, meets(decodes))
    pair = fleet("sglang", [prefill, prefill], [decode, decode])
    assert pair.ask().status == 200 and hang.closed.wait(30)
    eventually(pair.is_idle)
    rooms = [{body["bootstrap_room"] for body in pair.bodies(group)} for group in (pair.prefill, pair.decode)]
    assert rooms[0] == rooms[1] and len(rooms[0]) == 2


@pytest.mark.parametrize(("prefill", "status"), [([], 503), ([dies], 503), ([fails(400)], 400)])
def test_sglang_without_a_prefill_worker_fails_at_once(fleet, prefill, status):
    reply = fleet("sglang", prefill, [Hang()]).ask()
    assert reply.status == status and ("p0" in reply.json["error"]["message"]) == bool(prefill)


def test_roles_come_from_flags_and_files_and_a_gateway_can_ask_for_either(stage, tmp_path):
    config = tmp_path / "serve.toml"
    config.write_text('[[workers]]\ninstance_id = "d"\nrole = "decode"\n')
    service = stage.serve("--model", "m", "--workers", "p=prefill", "--config", config)
    assert [select(service, [1], role=role)["worker_id"] for role in ("prefill", "decode")] == ["p", "d"]
    reply = service.post("/register", {"instance_id": "x", "model_name": "m", "role": "encode"})
    assert reply.status == 400 and b"prefill, decode or both" in reply.body
