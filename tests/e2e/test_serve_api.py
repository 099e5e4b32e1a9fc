"""The routes keep the shapes of Dynamo's indexer and selection service, and refuse bad input by name."""

import re
from urllib.parse import quote

import pytest
from fake_engine import removed, stored
from harness import ROOT, eventually, request
from service_api import active, attach, choosable, register, reserve, scores, select, workers
from streams import metric

TOKENS = list(range(1, 13))
LOCAL_HASHES = [14643705804678351452, 16777012769546811212, 483935686894639516]
OVERLAP = {"longest_matched": 12, "gpu": 8, "cpu": 12, "disk": 12, "dp": {"0": 8}}
SCORES = {"scores": {"7": {"0": 8}}, "frequencies": [], "instances": {"7": OVERLAP}}


@pytest.fixture
def service(stage, engines):
    """Worker 7 holds two blocks on the device and a third in host memory. Worker "8" holds nothing."""
    service = stage.serve()
    engine = attach(service, 7, engines(), block_size=4)
    register(service, "8", block_size=4)
    engine.send(stored([1, 2], TOKENS[:8]), stored([3], TOKENS[8:], parent=2, medium="CPU"))
    eventually(lambda: service.post("/query", {"model_name": "m", "token_ids": TOKENS}).json == SCORES)
    return service


def test_tokens_and_hashes_of_either_sign_score_the_same(service):
    signed = [value - (value >> 63 << 64) for value in LOCAL_HASHES]
    for hashes in (LOCAL_HASHES, signed):
        assert service.post("/query_by_hash", {"model_name": "m", "block_hashes": hashes}).json == SCORES
    for body in (
        b'{"token_ids":[1,2,3,4,5,6,7,8,9,10,11,12,4294967295],"model_name":"m"}',
        b'\xef\xbb\xbf{\r\n "model_name": "\\u006d", "lora_name": null, "tenant_id": "x",\r\n "token_ids": [\r\n'
        b"1,2,3,4,5,6,7,8,9,10,11,12 ]}\r\n",
    ):
        assert service.post("/query", body).json == SCORES
    assert scores(service, []) == scores(service, TOKENS[1:]) == scores(service, TOKENS, cache_salt="s") == {}


def test_ranks_are_listed_apart_and_a_host_only_match_has_no_device_score(stage, engines):
    service = stage.serve()
    attach(service, 'a"\n', engines(rank=0)).send(stored([1], TOKENS[:4]))
    attach(service, 'a"\n', engines(rank=1), dp_rank=1).send(stored([1, 2], TOKENS[:8]))
    attach(service, "b", engines()).send(stored([1, 2], TOKENS[:8]), stored([1], TOKENS[:4], medium="CPU"), removed(1))
    expected = {
        "scores": {'a"\n': {"0": 4, "1": 8}},
        "frequencies": [],
        "instances": {
            'a"\n': {"longest_matched": 8, "gpu": 8, "cpu": 8, "disk": 8, "dp": {"0": 4, "1": 8}},
            "b": {"longest_matched": 4, "gpu": 0, "cpu": 4, "disk": 4, "dp": {"0": 0}},
        },
    }
    eventually(lambda: service.post("/query", {"model_name": "m", "token_ids": TOKENS}).json == expected)
    assert metric(service, "kvatlas_worker_blocks", 'worker="a\\"\\n"') == 3


def test_bad_requests_are_refused_with_their_cause(service):
    for path in ("/query", "/select", "/select_and_reserve"):
        for token in (-1, 2**32, 1.5, "1", None, [1]):
            reply = service.post(path, {"model_name": "m", "token_ids": [*TOKENS * 50, token]})
            assert (reply.status, reply.json) == (
                400,
                {"error": "token_ids[600] must be an integer from 0 to 4294967295"},
            )
        for body, status, cause in (
            (b"", 400, "JSON object"),
            (b"[1]", 400, "JSON object"),
            (b'{"model_name":"m","token_ids":[1,]}', 400, "not valid JSON"),
            (b'{"model_name":"\xff","token_ids":[1]}', 400, "UTF-8"),
            (b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}", 400, "nested"),
            ({"model_name": "m", "token_ids": [2**64]}, 400, "64 bits"),
            ({"model_name": "m"}, 400, "token_ids"),
            ({"token_ids": [1]}, 400, "model_name is missing"),
            ({"model_name": 1, "token_ids": [1]}, 400, "model_name must be a string"),
            ({"model_name": "M", "token_ids": [1]}, 404, 'the workers serve "m"'),
            ({"model_name": "m", "routing_group": "g", "token_ids": [1]}, 404, 'routing group "g"'),
        ):
            reply = service.post(path, body)
            assert reply.status == status and cause in reply.json["error"], (path, reply.body)
    assert service.post("/select", {"request": {"model": "m", "prompt": [1, -1]}}).status == 400
    assert service.post("/query_by_hash", {"model_name": "m", "block_hashes": [1.5]}).status == 400
    assert service.post("/query_by_hash", {"model_name": "m", "block_hashes": [1], "cache_salt": "s"}).status == 400
    assert (service.get("/query").status, service.get("/query").headers["Allow"]) == (405, "POST")
    assert "/openapi.json" in service.get("/nothing").json["error"]
    assert active(service) == {7: 0, "8": 0}
    assert metric(service, "kvatlas_http_requests_total", 'route="/query_by_hash",status="4xx"') == 2


def test_selection_follows_the_cache_explains_itself_and_adds_no_load(service):
    choice = select(service, [*TOKENS, 13], explain=True)
    assert (choice["worker_id"], choice["dp_rank"], choice["overlap"]) == (7, 0, OVERLAP)
    assert (choice["effective_prefill_tokens"], choice["block_size"]) == (1, 4)
    winner, loser = sorted(choice["candidates"], key=lambda candidate: candidate["cost"])
    assert (winner["worker_id"], winner["chosen"], loser["worker_id"], loser["chosen"]) == (7, True, "8", False)
    assert (winner["cached_tokens"], loser["cached_tokens"]) == (12, 0)
    assert loser["cost"] == pytest.approx(sum(loser["terms"].values()))
    assert select(service, TOKENS[:8])["effective_prefill_tokens"] == 4
    by_hash = service.post("/select", {"model_name": "m", "block_hashes": LOCAL_HASHES, "isl_tokens": 14}).json
    assert (by_hash["worker_id"], by_hash["effective_prefill_tokens"]) == (7, 2)
    assert select(service, TOKENS)["selection_id"] != choice["selection_id"]
    assert active(service) == {7: 0, "8": 0}


def test_a_reservation_holds_load_until_it_is_released(service):
    def load():
        first = service.get("/loads?model_name=m").json[0]
        return first["active_requests"], first["active_prefill_tokens"], first["active_decode_blocks"]

    body = {"model_name": "m", "token_ids": [*TOKENS, 1, 2, 3, 4], "selection_id": "a/b c"}
    path = "/reservations/" + quote("a/b c", safe="")
    reply = service.post("/select_and_reserve", body).json
    assert (reply["selection_id"], reply["isl_tokens"], reply["sequence_hashes"][1]) == (
        "a/b c",
        16,
        4945711292740353085,
    )
    assert service.post("/select_and_reserve", body).status == 409
    assert load() == (1, 4, 4)
    assert service.post(path + "/prefill_complete").status == 200
    assert load() == (1, 0, 4)
    assert service.delete(path, body={"prompt_tokens": 16, "cached_tokens": 12}).status == 200
    assert load() == (0, 0, 0)
    assert service.delete(path).status == service.post(path + "/prefill_complete").status == 404
    assert metric(service, "kvatlas_exact_predictions_total") == 1
    assert service.get("/loads?model_name=other").json == []


def test_an_earlier_selection_or_a_named_worker_can_be_booked(service):
    booking = {"selection_id": select(service, TOKENS)["selection_id"]}
    assert service.post("/reservations", booking).status == 201
    assert service.post("/reservations", booking).status == 404
    named = {"selection_id": "x", "model_name": "m", "worker_id": "8", "isl_tokens": 100}
    assert service.post("/reservations", named).json["effective_prefill_tokens"] == 100
    assert service.post("/reservations", named | {"selection_id": "y", "worker_id": 9}).status == 404
    assert active(service) == {7: 1, "8": 1}


def test_abandoned_reservations_expire(stage):
    service = stage.serve("--reservation-ttl", "100ms")
    register(service, 1)
    reserve(service, TOKENS)
    eventually(lambda: metric(service, "kvatlas_expired_reservations_total") == 1)
    assert active(service) == {1: 0}


def test_select_takes_an_openai_body_and_keeps_adapters_to_their_workers(stage):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url)
    plain = stage.mock_engine("plain", "--nats", broker.url, "--no-delay")
    stage.mock_engine("tuned", "--nats", broker.url, "--no-delay", "--adapter", "sql")
    chat = {"model": "m", "messages": [{"role": "user", "content": "the quick brown fox " * 40}], "max_tokens": 1}
    tokens = plain.post("/v1/chat/completions", chat).json["usage"]["prompt_tokens"]
    eventually(lambda: service.post("/select", {"request": chat}).json.get("cached_tokens"))
    choice = service.post("/select_and_reserve", {"request": chat}).json
    assert (choice["worker_id"], choice["endpoint"], choice["isl_tokens"]) == ("plain", plain.url, tokens)
    assert choice["cached_tokens"] == (tokens - 1) // 16 * 16

    assert (
        eventually(lambda: service.post("/select", {"request": chat | {"model": "sql"}}).json.get("worker_id"))
        == "tuned"
    )
    assert choosable(service, lora_name="sql") == {"tuned"}
    eventually(lambda: not choosable(service, lora_name="other"))
    reply = service.post("/select", {"model_name": "m", "token_ids": [1], "lora_name": "other"})
    assert reply.status == 503 and "2 without the adapter" in reply.json["error"]


def test_routing_groups_choose_a_prefill_and_a_decode_worker(stage):
    service = stage.serve()
    register(service, "p", routing_group="prefill")
    register(service, "d", routing_group="decode")
    assert [reserve(service, TOKENS, routing_group=group)["worker_id"] for group in ("prefill", "decode")] == ["p", "d"]
    assert [worker["worker_id"] for worker in service.get("/workers?routing_group=decode").json] == ["d"]


def test_a_dump_larger_than_any_buffer_holds_every_model_and_block(service, engines):
    blocks = 60000
    for model, worker in (("big", 1), ("big", "two"), ("other", 3)):
        engine = attach(service, worker, engines(), model_name=model)
        engine.send(stored(list(range(1, blocks + 1)), list(range(4 * blocks))))
    eventually(lambda: metric(service, "kvatlas_worker_blocks") == 3 * blocks + 3)
    dump = service.get("/dump").json
    assert sorted(dump) == ["big:default", "m:default", "other:default"] and dump["m:default"]["block_size"] == 4
    held = {}
    for event in (event for index in dump.values() for event in index["events"]):
        held.setdefault(event["worker_id"], []).extend(event["event"]["data"]["stored"]["blocks"])
    assert {worker: len(each) for worker, each in held.items()} == {1: blocks, "two": blocks, 3: blocks, 7: 3}
    assert [block["tokens_hash"] for block in held[7]] == LOCAL_HASHES


def conforms(value, schema, schemas):
    schema = schemas[schema["$ref"].rsplit("/", 1)[1]] if "$ref" in schema else schema
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
    assert kinds.get(type(value), "null") in schema["type"] and value in schema.get("enum", [value]), (value, schema)
    for element in value if isinstance(value, list) else []:
        conforms(element, schema["items"], schemas)
    if isinstance(value, dict) and len(schema.keys() & {"properties", "additionalProperties"}) == 1:
        assert set(schema.get("required", [])) <= set(value)
        for name, field in value.items():
            conforms(field, schema.get("additionalProperties") or schema["properties"][name], schemas)


def test_the_openapi_description_and_the_manual_match_the_service(service):
    description = service.get("/openapi.json").json
    served = set(re.findall(r'kvatlas_http_requests_total\{route="([^"]+)"', service.get("/metrics").body.decode()))
    assert {path for path in description["paths"] if not path.startswith("/v1/")} == served
    manual = (ROOT / "docs" / "http-api.md").read_text()
    assert [path for path in served if path.replace("{id}", "ID") + "`" not in manual] == []

    prompt = {"model_name": "m", "token_ids": TOKENS, "explain": True}
    calls = [("post", path, prompt) for path in ("/query", "/select", "/select_and_reserve")]
    calls += [("get", path, None) for path in ("/loads", "/workers", "/status", "/dump", "/ready", "/health", "/peers")]
    for method, path, body in calls:
        schema = description["paths"][path][method]["responses"]["200"]["content"]["application/json"]["schema"]
        conforms(request(method.upper(), service.url + path, body).json, schema, description["components"]["schemas"])
    assert service.get("/").headers["Content-Type"].startswith("text/html")
    assert set(workers(service)) == {7, "8"}
