"""When scores or hits are low, the status, /workers, the metrics and the log say why."""

import json
import re

from fake_engine import A, B, local_endpoint, stored
from harness import ROOT, eventually, free_port, kvatlas
from service_api import attach, await_exact, complete, register, scores, status, warnings, workers
from streams import metric


def prompt(number, length=257):
    return list(range(1000 * number, 1000 * number + length))


def test_a_wrong_event_port_is_named_everywhere_while_requests_succeed(stage):
    service, wrong = stage.serve(), local_endpoint()
    register(service, "w\x1b[2J", url=stage.mock_engine("w", "--no-delay").url, endpoint=wrong)
    complete(service, prompt(1))
    problem = eventually(lambda: warnings(service).get("not_connected"))
    assert wrong in problem["cause"] and "event port" in problem["remedy"]

    rank = workers(service)["w\x1b[2J"]["ranks"][0]
    assert wrong in rank["last_error"] and rank["problems"][0]["code"] == "not_connected"
    assert metric(service, "kvatlas_problem", 'code="not_connected"') == 1
    text = kvatlas("status", "--url", service.url).stdout
    assert wrong in text and "event port" in text and "\x1b" not in text
    eventually(lambda: "[not_connected]" in service.log)
    service.post("/unregister", {"instance_id": "w\x1b[2J", "model_name": "m"})
    eventually(lambda: "[not_connected] has ended" in service.log)
    assert service.log.count("[not_connected]") == 2


def test_each_reason_for_zero_scores_has_its_own_name(stage, engines):
    service = stage.serve()
    assert set(warnings(service)) == {"no_workers"}
    attach(service, "idle", engines())
    attach(service, "quiet", engines(), url=stage.mock_engine("quiet", "--no-delay").url)
    attach(service, "garbled", engines()).send_payload(b"\xc1")
    attach(service, "orphaned", engines()).send(stored([2], B, parent=1))
    attach(service, "resized", engines(), block_size=8).send(stored([1], A))
    attach(service, "fine", engines()).send(stored([1], A))
    complete(service, prompt(1))
    scores(service, A, model_name="org/m")

    def found():
        problems = service.get("/status").json["problems"]
        return {(each.get("worker_id"), each["code"]) for each in problems if each["severity"] == "warning"}

    expected = {("quiet", "no_events"), ("garbled", "undecodable"), ("orphaned", "unknown_parents")}
    expected |= {("resized", "reported"), ("resized", "skipped_events"), (None, "unknown_model")}
    eventually(lambda: found() == expected)
    assert '"org/m"' in warnings(service)["unknown_model"]["cause"]
    assert "no_events" in [problem["code"] for problem in workers(service)["idle"]["ranks"][0]["problems"]]
    assert all(problem["remedy"] for problem in status(service)["problems"])


def test_status_says_why_it_has_no_answer(stage):
    result = kvatlas("status", "--url", f"http://127.0.0.1:{free_port()}")
    assert result.returncode == 1 and "refused" in result.stderr
    result = kvatlas("status", "--url", stage.mock_engine("w").url)
    assert result.returncode == 1 and "is it `kvatlas serve`" in result.stderr


def staged_fleet(stage, *flags, cache_tokens=1 << 20):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, *flags)
    stage.mock_engine("w", "--nats", broker.url, "--no-delay", "--cache-tokens", cache_tokens)
    await_exact(service, "w")
    return broker, service


def assert_cause(service, requests, cause, codes):
    eventually(lambda: metric(service, "kvatlas_requests_total") == requests and set(warnings(service)) == codes)
    traffic = status(service)["traffic"]
    missed = traffic["missed_tokens"]
    assert traffic["main_miss_cause"] == cause, missed
    assert traffic["cached_tokens"] + sum(missed.values()) == traffic["prompt_tokens"]
    for name in ("kvatlas_missed_tokens_total", "kvatlas_worker_missed_tokens_total"):
        assert metric(service, name, f'cause="{cause}"') == missed[cause]


def test_caches_that_are_too_small_show_as_evictions(stage):
    _, service = staged_fleet(stage, cache_tokens=1024)
    for number in [*range(8)] * 3:
        complete(service, prompt(number), headers={"x-kvatlas-flush": "1"})
    assert_cause(service, 24, "evicted", {"caches_too_small"})
    assert re.search(r"model m +24 +0\.0% +33\.\d% +66\.\d%", kvatlas("status", "--url", service.url).stdout)


def test_a_dead_tokenizer_shows_as_tokens_unavailable(stage):
    _, service = staged_fleet(stage, "--tokenizer-url", f"http://127.0.0.1:{free_port()}")
    for number in range(12):
        complete(service, f"question {number} " * 100)
    assert_cause(service, 12, "tokens_unavailable", {"tokenizer_down"})


def test_a_cut_event_feed_shows_as_out_of_sync(stage):
    broker, service = staged_fleet(stage)
    broker.kill()
    eventually(lambda: "[broker_unreachable]" in service.log)
    for number in range(12):
        complete(service, prompt(number))
    assert_cause(service, 12, "out_of_sync", {"broker_unreachable"})


def test_a_feed_that_stops_while_the_engine_works_is_noticed(stage, engines):
    service = stage.serve()
    engine = attach(service, "w", engines(), url=stage.mock_engine("w", "--no-delay").url)
    engine.send(stored([1], A))
    eventually(lambda: scores(service, A) and not warnings(service))
    for number in range(3):
        complete(service, prompt(number + 1))
    eventually(lambda: set(warnings(service)) == {"events_stopped"})
    engine.send(stored([2], B))
    eventually(lambda: not warnings(service))


def test_hits_that_the_engine_does_not_report_are_shown_as_predictions(stage, fake):
    service, usage = stage.serve(), {"prompt_tokens": 161, "prompt_tokens_details": None}
    fake(service, routes={"/v1/completions": lambda handler: handler.reply(200, {"usage": usage})})
    for _ in range(2):
        complete(service, [1] * 161)
    eventually(lambda: status(service)["traffic"]["requests"] == 2)
    report = status(service)
    for traffic in (report["recent_traffic"], report["models"]["m"], report["workers"][0]["ranks"][0]["traffic"]):
        assert (
            traffic["hit_rate_is_predicted"] and traffic["unreported_cached_tokens"] == traffic["cached_tokens"] == 160
        )
    text = kvatlas("status", "--url", service.url).stdout
    assert text.count("49.7% predicted") == 3 and "notice [hits_not_reported]" in text

    usage["prompt_tokens_details"] = {"cached_tokens": 160}
    for _ in range(10):
        complete(service, [1] * 161)
    eventually(lambda: status(service)["traffic"]["requests"] == 12)
    text = kvatlas("status", "--url", service.url).stdout
    assert "% predicted" not in text and "hits_not_reported" not in text


def test_a_request_for_an_unknown_model_counts_once_on_every_route(stage, fake):
    service = stage.serve()
    fake(service, routes={"/v1/responses": lambda handler: handler.reply(200, {"id": "resp_1"})})
    service.post("/v1/responses", {"model": "m", "input": "a"})
    chat = {"model": "x", "messages": [{"role": "user", "content": "a"}]}
    requests = [
        *((path, chat) for path in ("/v1/chat/completions", "/v1/messages", "/tokenize")),
        ("/select", {"request": chat}),
        *(("/v1/completions", {"model": "x", "prompt": prompt}) for prompt in ("a", [1])),
        ("/v1/responses", {"model": "x", "input": "a", "previous_response_id": "resp_1"}),
        *((path, {"model_name": "x", "token_ids": [1]}) for path in ("/query", "/select", "/select_and_reserve")),
    ]
    for count, (path, body) in enumerate(requests, 1):
        assert service.post(path, body | {"model_name": "x"}).status == 404
        assert warnings(service)["unknown_model"]["cause"].startswith(f"{count} request"), path


def test_decisions_are_logged_with_their_request_id_and_the_log_can_be_rotated(stage, tmp_path):
    path = tmp_path / "decisions.jsonl"
    service = stage.serve("--decision-log", path)
    register(service, 7, url=stage.mock_engine("w", "--no-delay").url)
    complete(service, prompt(1), headers={"x-request-id": 'first "one"'})
    first = json.loads(eventually(path.read_text))
    assert (first["version"], first["request_id"], first["worker_id"], first["isl_tokens"]) == (
        1,
        'first "one"',
        7,
        257,
    )

    path.rename(tmp_path / "old.jsonl")
    assert service.post("/reopen_logs").status == 200
    service.post("/select", {"model_name": "m", "token_ids": A}, headers={"x-request-id": "second"})
    assert service.stop() == 0
    assert json.loads(path.read_text())["request_id"] == "second"


def test_the_manual_lists_every_metric_problem_and_flag(stage):
    _, service = staged_fleet(stage)
    complete(service, prompt(1))
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    metrics = re.findall(r"# TYPE kvatlas_(\w+)", service.get("/metrics").body.decode())
    codes = re.findall(
        r'(?:problems, |split_problem\()"(\w+)"', (ROOT / "router/service/src/monitor/diagnosis.cpp").read_text()
    )
    flags = re.findall(r"^  (--[\w-]+)", kvatlas("serve", "--help").stdout, re.MULTILINE)
    assert min(map(len, (metrics, codes, flags))) > 15
    assert [name for name in metrics + codes + flags if not re.search(f"`{name}[` ]", manual)] == []
