"""One fault gives one warning with a remedy that fits, and workers that have left stay listed."""

import re

from fake_engine import A, B, start_relay, stored
from harness import ROOT, eventually, free_port, kvatlas
from service_api import attach, await_exact, nats_fleet, register, scores, status, workers


def problems(service):
    return [(each.get("worker_id"), each["code"]) for each in service.get("/status").json["problems"]]


def test_a_dead_zmq_engine_is_one_warning(stage, engines):
    service, server = stage.serve(), stage.mock_engine("w", "--no-delay")
    engine = attach(service, "w", engines(), url=server.url)
    engine.send(stored([2], B, parent=1))
    eventually(lambda: problems(service) == [("w", "unknown_parents")])
    server.kill()
    engine.stop()
    assert service.post("/v1/completions", {"model": "m", "prompt": "hello"}).status == 503
    eventually(lambda: not workers(service)["w"]["ranks"][0]["connected"] and not workers(service)["w"]["healthy"])
    assert problems(service) == [("w", "unhealthy")]


def test_a_broker_outage_is_one_warning(stage):
    broker, service, _ = nats_fleet(stage, "a", "b")
    eventually(
        lambda: service.post("/v1/completions", {"model": "m", "prompt": [1] * 99}) and scores(service, [1] * 99)
    )
    broker.kill()
    eventually(lambda: all(worker["ranks"][0]["state"] == "partial" for worker in workers(service).values()))
    eventually(lambda: problems(service) == [(None, "broker_unreachable")])
    assert problems(stage.serve("--nats", broker.url)) == [(None, "broker_unreachable")]


def test_one_problem_on_many_workers_reads_as_one(stage):
    names = ",".join(f"w{number:02}=http://127.0.0.1:{free_port()}" for number in range(12))
    service = stage.serve("--model", "m", "--workers", names)
    eventually(lambda: [code for _, code in problems(service)].count("unhealthy") == 12)
    text = kvatlas("status", "--url", service.url).stdout
    assert text.count("[unhealthy]") == 1 and "Also w01 rank 0, " in text and "and 4 more" in text
    eventually(lambda: "[unhealthy]" in service.log)
    assert service.stop() == 0
    assert service.log.count("[unhealthy]. ") == 1


def test_someone_who_has_a_relay_is_not_told_to_get_one(stage, engines):
    broker, engine = stage.nats(), engines(replay=False)
    service = stage.serve("--nats", broker.url)
    start_relay(stage, broker, engine)
    engine.await_subscriber().send(stored([1], A), lost=True)
    engine.send(stored([2], B))
    eventually(lambda: scores(service, B) and ("w", "history_missing") in problems(service))
    remedies = " ".join(problem["remedy"] for problem in status(service)["problems"])
    assert "--replay-endpoint" in remedies and "`kvatlas relay`" not in remedies


def test_every_flag_that_a_remedy_or_an_alert_names_exists():
    flag = r"(?<![\w-])--[a-z][a-z-]+"
    helps = "".join(kvatlas(command, "--help").stdout for command in ("serve", "relay", "simulate", "status"))
    known = set(re.findall(f"^  ({flag})", helps, re.MULTILINE))
    of_the_engines = {"--kv-events-config", "--served-model-name", "--enable-prompt-tokens-details"}
    of_the_engines |= {"--enable-cache-report"}
    texts = [(ROOT / "deploy/monitoring/alerts.yml").read_text()]
    folders = (
        "router/service/src",
        "indexer/feeds/src",
        "events/relay/src",
        "events/src/engine",
        "events/transport/src",
    )
    for source in (path for folder in folders for path in (ROOT / folder).rglob("*.cpp")):
        texts += re.findall(r'"(?:[^"\\\n]|\\.)*"', source.read_text())
    named = set(re.findall(flag, " ".join(texts)))
    assert len(named) > 10 and named - known - of_the_engines == set()


def test_workers_that_left_stay_listed_with_how_they_went(stage):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url, "--silent-after", 2, "--forget-after", 3)
    polite, crashing = (stage.mock_engine(name, "--nats", broker.url) for name in ("polite", "crashing"))
    stage.mock_engine("staying", "--nats", broker.url)
    await_exact(service, "polite", "crashing", "staying")
    register(service, 7, url=polite.url)
    assert 7 in workers(service)
    service.post("/unregister", {"instance_id": 7, "model_name": "m"})
    polite.stop()
    crashing.kill()

    def departed():
        return {each["worker_id"]: each["how"] for each in service.get("/status").json["departed_workers"]}

    eventually(lambda: departed() == {7: "unregistered", "polite": "goodbye", "crashing": "went_silent"})
    assert list(workers(service)) == ["staying"]
    text = kvatlas("status", "--url", service.url).stdout
    assert re.search(r"worker polite +0 +m +\d+ s ago +said goodbye", text)
    assert re.search(r"worker crashing +0 +m +\d+ s ago +went silent \d+ s ago", text)

    crashing.start()
    eventually(lambda: set(departed()) == {7, "polite"})
