"""What an operator sees of finished requests: the request log, GET /requests, and the figures made from them."""

import json
import re

import pytest
from harness import KVATLAS, ROOT, eventually, kvatlas
from service_api import await_exact, complete, nats_fleet, register, scores, status
from streams import Stream, metric
from test_serve_api import conforms

GOLDEN = ROOT / "tests/golden/request-log-v1.jsonl"
STREAM = {"model": "m", "max_tokens": 5, "stream": True, "stream_options": {"include_usage": True}}


def prompt(number, length=257):
    return list(range(1000 * number, 1000 * number + length))


def record_of(service, request_id):
    return eventually(lambda: service.get(f"/requests?request_id={request_id}").json)[0]


def send(service, request_id, tokens):
    complete(service, tokens, headers={"x-request-id": request_id})
    return record_of(service, request_id)


def lines_of(path, count):
    eventually(lambda: path.read_text().count("\n") == count)
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_latencies_are_kept_by_model_and_reach_the_metrics_and_status(stage):
    service = stage.serve()
    register(service, "w", url=stage.mock_engine("w", "--step-time", "20ms", "--adapter", "sql").url, adapters=["sql"])
    assert service.post("/v1/completions", STREAM | {"prompt": "hello"}).status == 200
    assert service.post("/v1/completions", {"model": "sql", "prompt": "hello", "max_tokens": 1}).status == 200
    assert service.post("/v1/completions", {"model": "made up", "prompt": "hello"}).status == 404
    eventually(lambda: status(service)["recent_requests"]["finished"] == 3)

    counts = {
        "time_to_first_token": 1,
        "time_per_output_token": 1,
        "request_duration": 2,
        "routing": 2,
        "tokenizing": 2,
    }
    report = status(service)
    assert report["recent_requests"]["failed"] == 1 and list(report["recent_requests_by_model"]) == ["m"]
    for name, count in counts.items():
        assert metric(service, f"kvatlas_proxy_{name}_seconds_count") == count
        assert metric(service, f"kvatlas_proxy_{name}_seconds_bucket", 'model="m",le="+Inf"') == count
        latency = report["recent_requests_by_model"]["m"]["latencies"][name]
        assert latency["count"] == count and 0 < latency["p50_s"] <= latency["p99_s"]
    streamed = next(record for record in service.get("/requests").json if record["streamed"])
    first_token = metric(service, "kvatlas_proxy_time_to_first_token_seconds_sum")
    assert first_token == pytest.approx(streamed["ttft_ms"] / 1000, abs=1e-5)
    median = report["recent_requests"]["latencies"]["time_to_first_token"]["p50_s"]
    assert median == pytest.approx(first_token, rel=0.4)
    decoding = streamed["total_ms"] - streamed["ttft_ms"]
    assert streamed["time_per_output_token_ms"] == pytest.approx(decoding / 4, abs=0.01)
    assert re.search(r"model m +2 +0( +[\d.]+ / [\d.]+){5}\n", kvatlas("status", "--url", service.url).stdout)


def test_errors_and_retries_are_counted_by_worker_and_cause_and_outlast_the_worker(stage, fake):
    service = stage.serve("--policy", "round-robin")
    register(service, "good", url=stage.mock_engine("good", "--no-delay").url)
    fake(service, "bad", {"/v1/completions": lambda handler: handler.hang_up()})
    eventually(lambda: complete(service, prompt(1)) and metric(service, "kvatlas_worker_errors_total"))
    labels = 'worker="bad",dp_rank="0",cause="closed"'
    assert metric(service, "kvatlas_worker_errors_total", labels) > 0
    assert metric(service, "kvatlas_worker_retries_total", labels) > 0
    assert metric(service, "kvatlas_worker_errors_total", 'worker="good"') == 0
    assert re.search(r"worker bad of m +0 +\d +\d+ s ago +closed", kvatlas("status", "--url", service.url).stdout)
    retried = next(record for record in service.get("/requests").json if record["failed_attempts"])
    assert (retried["outcome"], retried["worker_id"]) == ("ok", "good")
    assert retried["failed_attempts"][0].items() >= {"worker_id": "bad", "cause": "closed", "retried": True}.items()

    service.post("/unregister", {"instance_id": "bad", "model_name": "m"})
    assert status(service)["departed_workers"][0]["errors"]["last_cause"] == "closed"
    assert metric(service, "kvatlas_worker_errors_total", labels) > 0

    description = service.get("/openapi.json").json
    for path in ("/requests", "/status"):
        schema = description["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        conforms(service.get(path).json, schema, description["components"]["schemas"])


def test_the_log_has_a_line_for_each_request_in_the_golden_form_and_can_be_rotated(stage, tmp_path):
    path = tmp_path / "requests.jsonl"
    service = stage.serve("--request-log", path)
    register(service, 7, url=stage.mock_engine("w", "--step-time", "10ms").url)
    service.post("/v1/completions", STREAM | {"prompt": prompt(1)}, headers={"x-request-id": 'first "one"'})
    lines_of(path, 1)
    service.post("/v1/completions", {"model": "other", "prompt": "hello"}, headers={"x-request-id": "second"})

    def lasting_part(record):
        varying = [name for name in record if name.endswith("_ms") or name == "error"]
        return record | {name: type(record[name]) for name in varying}

    for line, golden in zip(lines_of(path, 2), GOLDEN.read_text().splitlines(), strict=True):
        assert lasting_part(line).items() >= lasting_part(json.loads(golden)).items()

    path.rename(tmp_path / "old.jsonl")
    assert service.post("/reopen_logs").status == 200
    with Stream(service, "/v1/completions", STREAM | {"prompt": prompt(2), "max_tokens": 10000}) as stream:
        stream.read_until(b"data:")
    assert lines_of(path, 1)[0]["outcome"] == "client_left"
    assert metric(service, "kvatlas_proxy_failed_requests_total") == 0


def test_requests_are_found_by_id_and_by_failure(stage):
    service = stage.serve()
    register(service, "w", url=stage.mock_engine("w", "--no-delay").url)
    service.post("/v1/completions", b"{", headers={"x-request-id": "early " + "x" * 1000})
    for number in range(105):
        complete(service, [1], headers={"x-request-id": f"r-{number}."})
    assert record_of(service, "r-104.") == service.get("/requests").json[0]
    assert len(service.get("/requests").json) == 100
    assert [record["request_id"] for record in service.get("/requests?request_id=r-0").json] == ["r-0."]
    (failed,) = service.get("/requests?outcome=failed").json
    assert (failed["status"], failed["outcome"], len(failed["request_id"])) == (400, "failed", 256) and failed["error"]


@pytest.mark.parametrize("code", [400, 500, 503])
def test_an_engine_that_repeats_the_prompt_does_not_get_it_into_the_log(stage, fake, tmp_path, code):
    service = stage.serve("--request-log", tmp_path / "log")
    echo = {"/v1/completions": lambda handler: handler.reply(code, {"error": {"message": handler.body.decode()}})}
    for name in "ab":
        fake(service, name, echo)
    service.post("/v1/completions", {"model": "m", "prompt": "my secret"})
    (line,) = lines_of(tmp_path / "log", 1)
    assert line["outcome"] == "failed" and str(code) in line["error"] and "secret" not in json.dumps(line)


def test_a_record_names_the_worker_that_held_the_prefix(stage):
    _, service, _ = nats_fleet(stage, "a", "b")
    first = send(service, "first", prompt(1))
    assert (first["miss_cause"], first["missed_tokens"], first["passed_over"]) == (
        "never_seen",
        {"never_seen": 257},
        None,
    )
    eventually(lambda: scores(service, prompt(1)))
    again = send(service, "again", prompt(1))
    assert (again["predicted_cached_tokens"], again["reported_cached_tokens"]) == (256, 256)

    assert service.post("/drain", {"instance_id": first["worker_id"], "model_name": "m"}).status == 200
    moved = send(service, "moved", prompt(1))
    assert (moved["miss_cause"], moved["missed_tokens"]["passed_over"]) == ("passed_over", 256)
    assert moved["passed_over"].items() >= {"worker_id": first["worker_id"], "cached_tokens": 256}.items()
    assert moved["passed_over"]["because"] == "drained"
    assert moved["prefix_hash"] is None, "without a key, no hash is written"


def test_replay_finds_an_evicted_prefix_by_the_records_keyed_hash(stage, tmp_path):
    key, wrong_key, events = tmp_path / "key", tmp_path / "wrong", tmp_path / "kv.jsonl"
    key.write_text("the key")
    wrong_key.write_text("another key")
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, "--trace-key-file", key)
    stage.mock_engine("w", "--nats", broker.url, "--no-delay", "--cache-tokens", 512)
    recorder = stage.start(KVATLAS, "record", "--nats", broker.url, "--out", events)
    await_exact(service, "w")
    eventually(lambda: events.exists() and '"snapshot"' in events.read_text())
    for number in (1, 2, 3):
        assert send(service, f"new-{number}", prompt(number))["prefix_hash"] is None

    eventually(lambda: not scores(service, prompt(1)))
    late = send(service, "late", prompt(1))
    assert (late["miss_cause"], late["reported_cached_tokens"]) == ("evicted", 0)
    prefix = late["prefix_hash"]
    assert re.fullmatch("16:[0-9a-f]{14}", prefix)

    def changes(*flags):
        result = kvatlas("replay", events, "--json", "--prefix", *flags)
        return [(each["change"], each["tokens"]["gpu"]) for each in json.loads(result.stdout)["changes"]]

    eventually(lambda: changes(prefix, "--trace-key-file", key).count(("stored", 256)) == 2)
    assert recorder.stop() == 0
    by_tokens = changes(",".join(map(str, prompt(1))))
    assert changes(prefix, "--trace-key-file", key) == by_tokens[by_tokens.index(("stored", 256)) :]
    assert ("removed", 0) in by_tokens and changes(prefix, "--trace-key-file", wrong_key) == []
    assert "--trace-key-file" in kvatlas("replay", events, "--prefix", prefix).stderr
