"""Shorthand for the service's API, for model "m"."""

import json

from harness import eventually, kvatlas


def register(service, worker, **fields):
    reply = service.post("/register", {"instance_id": worker, "model_name": "m"} | fields)
    assert reply.status == 201, reply.body


def attach(service, worker, engine, **fields):
    """Registers a fake engine, and returns it once its events will arrive."""
    register(service, worker, endpoint=engine.endpoint, **fields)
    return engine.await_subscriber()


def scores(service, tokens, **fields):
    """The device score of each worker that has one."""
    reply = service.post("/query", {"model_name": "m", "token_ids": tokens} | fields)
    assert reply.status in (200, 404), reply.body
    return {worker: match["gpu"] for worker, match in reply.json.get("instances", {}).items()}


def select(service, tokens, path="/select", **fields):
    reply = service.post(path, {"model_name": "m", "token_ids": tokens} | fields)
    assert reply.status == 200, reply.body
    return reply.json


def reserve(service, tokens, **fields):
    return select(service, tokens, "/select_and_reserve", **fields)


def choosable(service, **fields):
    """The workers that could get a request now."""
    reply = service.post("/select", {"model_name": "m", "token_ids": [1], "explain": True} | fields)
    return {candidate["worker_id"] for candidate in reply.json.get("candidates", [])}


def workers(service):
    return {worker["worker_id"]: worker for worker in service.get("/workers").json}


def active(service):
    return {load["worker_id"]: load["active_requests"] for load in service.get("/loads").json}


def await_exact(service, *ids):
    def exceptions():
        ranks = {name: worker["ranks"][0] for name, worker in workers(service).items()}
        exact = {name for name, rank in ranks.items() if rank["state"] == "exact"}
        return {name: ranks.get(name) for name in exact ^ set(ids)}

    try:
        eventually(lambda: not exceptions())
    except AssertionError as error:
        raise AssertionError(f"not as expected: {exceptions()}") from error


def nats_fleet(stage, *names, flags=()):
    """A broker, a router that is in sync with one fast mock engine for each name, and those engines."""
    broker = stage.nats()
    service = stage.serve("--nats", broker.url)
    engines = [stage.mock_engine(name, "--nats", broker.url, "--no-delay", *flags) for name in names]
    await_exact(service, *names)
    return broker, service, engines


def complete(server, prompt, **options):
    reply = server.post("/v1/completions", {"model": "m", "prompt": prompt, "max_tokens": 1}, **options)
    assert reply.status == 200, reply.body
    return reply


def status(service):
    result = kvatlas("status", "--url", service.url, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def warnings(service):
    problems = service.get("/status").json["problems"]
    return {problem["code"]: problem for problem in problems if problem["severity"] == "warning"}
