"""What the trusted headers keep apart: tenants' models, salts and KV."""

import hashlib
import http.client
import json

import pytest
from fake_engine import stored
from harness import eventually
from service_api import attach

COMPLETIONS, EMBEDDINGS, AUDIO = "/v1/completions", "/v1/embeddings", "/v1/audio/transcriptions"
TOKENS = list(range(64))
PROMPT = {"model": "m", "prompt": TOKENS}
GROUPS, SALTS = ["--group-header", "x-group"], ["--salt-header", "x-salt"]
ALICE = {"X-Salt": "alice"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def members(body):
    """Every member of a JSON object, including those that repeat a name."""
    return json.loads(body, object_pairs_hook=list)


def test_an_unknown_model_reveals_only_the_tenants_own_models(stage, fake):
    asked = {"model_name": "typo", "routing_group": "rival"}
    requests = [
        (COMPLETIONS, PROMPT | {"model": "typo"}),
        ("/query", asked | {"token_ids": TOKENS}),
        ("/query_by_hash", asked | {"block_hashes": [1]}),
        ("/reservations", asked | {"selection_id": "s", "worker_id": "w", "token_ids": TOKENS}),
        ("/select_and_reserve", asked | {"token_ids": TOKENS}),
        ("/select", asked | {"token_ids": TOKENS}),
        ("/select", asked | {"block_hashes": [1]}),
        ("/select", asked | {"request": {"prompt": "hi"}}),
    ]
    for flags in (GROUPS, []):
        router = stage.serve(*flags)
        fake(router, "a", model="ours", routing_group="team")
        fake(router, "b", model="secret", routing_group="rival")
        for path, body in requests:
            for group in ("team", "empty"):
                reply = router.post(path, body, headers={"X-Group": group})
                assert reply.status == 404, reply.body
                assert (b"ours" in reply.body) == (group == "team" or not flags)
                assert (b"secret" in reply.body or b"rival" in reply.body) == (not flags)


@pytest.mark.parametrize(
    "label", ["application/json", "text/plain", "multipart/form-data; boundary=b", FORM["Content-Type"]]
)
def test_the_tenants_salt_is_the_only_one_that_a_worker_sees(stage, fake, label):
    router = stage.serve(*SALTS)
    worker = fake(router)
    for body in (
        b'\n {"model": "m"}',
        b'{"cache_salt": "bob", "model": "m", "cache_salt": "bob"}',
        b'{"cache_salt":null , "cache\\u005fsalt":["bob"],"\\u0063ache_salt":"bob","model":"m"}',
    ):
        for path in (COMPLETIONS, EMBEDDINGS):
            assert router.post(path, body, headers=ALICE | {"Content-Type": label}).status == 200
            assert sorted(members(worker.got(path)[-1].body)) == [("cache_salt", "alice"), ("model", "m")]
    for body in ('{"cache_salt": "bob"}'.encode("utf-16"), b"model=m&cache_salt=bob"):
        assert router.post(EMBEDDINGS, body, headers=ALICE | {"Content-Type": label}).status == 400


def test_each_header_value_has_a_salt_of_its_own_that_vllm_accepts(stage, fake):
    router = stage.serve(*SALTS)
    worker = fake(router)

    def salt_for(value):
        assert router.post(COMPLETIONS, PROMPT | {"cache_salt": "bob"}, headers={"X-Salt": value}).status == 200
        return json.loads(worker.got(COMPLETIONS)[-1].body)["cache_salt"]

    for literal in ("alice", "a" * 128, "é" * 128, "\ufffd", "sha256-short"):
        assert salt_for(literal.encode()) == literal
    lookalike = salt_for(b"alice@corp.example").encode()
    for value in (b"alice@corp.example", b"a/b", b"a\\b", b"a" * 129, b"\xe9", b"\xe8", b"", lookalike):
        assert salt_for(value) == "sha256-" + hashlib.sha256(value).hexdigest()


@pytest.mark.parametrize("name", ["X-Salt", "X-Group"])
def test_a_trusted_header_with_two_values_is_refused(stage, fake, name):
    router = stage.serve(*GROUPS, *SALTS)
    fake(router)
    body = json.dumps(PROMPT).encode()
    for first, status in (("other", 400), ("", 400), ("default", 200)):
        connection = http.client.HTTPConnection("127.0.0.1", router.port, timeout=60)
        connection.putrequest("POST", COMPLETIONS)
        for header in ((name, first), (name.lower(), "default"), ("Content-Length", str(len(body)))):
            connection.putheader(*header)
        connection.endheaders(body)
        assert connection.getresponse().status == status
        connection.close()


def test_the_api_applies_the_tenants_salt_to_every_form_of_prompt(stage, fake):
    router = stage.serve(*SALTS)
    fake(router)

    def hashes(body, headers=None):
        return router.post("/select_and_reserve", {"model_name": "m"} | body, headers=headers).json["sequence_hashes"]

    expected = hashes({"token_ids": TOKENS, "cache_salt": "alice"})
    assert expected != hashes({"token_ids": TOKENS, "cache_salt": "bob"})
    assert hashes({"token_ids": TOKENS, "cache_salt": "bob"}, ALICE) == expected
    assert hashes({"request": PROMPT | {"cache_salt": "bob"}}, ALICE) == expected
    for path in ("/select", "/query_by_hash"):
        assert router.post(path, {"model_name": "m", "block_hashes": [1]}, headers=ALICE).status == 400


def test_a_query_does_not_see_the_blocks_of_another_salt(stage, engines):
    router = stage.serve(*SALTS)
    attach(router, "w", engines()).send(stored([1], TOKENS[:4]))
    query = {"model_name": "m", "token_ids": TOKENS}
    eventually(lambda: router.post("/query", query).json.get("instances"))
    assert router.post("/query", query, headers=ALICE).json["instances"] == {}


@pytest.mark.parametrize("flags", [GROUPS, SALTS, []])
def test_kv_transfers_are_refused_only_where_tenants_are_kept_apart(stage, fake, flags):
    router = stage.serve(*flags)
    worker = fake(router)
    transfer = {"kv_transfer_params": {"do_remote_prefill": True}}
    fields = [
        transfer,
        {"ec_transfer_params": {"a": 1}},
        {"vllm_xargs": transfer},
        {"sampling_params": {"extra_args": transfer}},
        {"bootstrap_host": "h"},
        {"bootstrap_room": [0]},
    ]
    requests = [(path, PROMPT | each, {}) for each in fields for path in (COMPLETIONS, "/v1/chat/completions/batch")]
    requests += [
        (COMPLETIONS, b'{"model": "m", "kv\\u005ftransfer_params": {"a": 1}}', {}),
        (COMPLETIONS, PROMPT, {"X-Override-Bootstrap-Room": "7"}),
        (AUDIO, b'model=m&vllm_xargs={"kv_transfer_params":{"a":1}}', FORM),
    ]
    for path, body, headers in requests:
        assert router.post(path, body, headers=headers).status == (400 if flags else 200), body
    assert sum(request.method == "POST" for request in worker.received) == (0 if flags else len(requests))

    harmless = {"kv_transfer_params": None, "bootstrap_host": None, "tools": [transfer], "metadata": transfer}
    assert router.post(COMPLETIONS, PROMPT | harmless).status == 200
