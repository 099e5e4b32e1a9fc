"""What one client's request must not be able to do to the fleet, or learn about other clients."""

import socket

import pytest
from fake_worker import register

COMPLETIONS = "/v1/completions"
PROMPT = {"model": "m", "prompt": list(range(100))}
CHOICE_HEADERS = ("x-kvatlas-worker", "x-kvatlas-dp-rank", "x-kvatlas-cached-tokens")
ADMIN = {"Authorization": "Bearer admin"}


def dies_of_poison(handler):
    if b"poison" not in handler.body:
        return handler.reply(200, {})
    handler.server.socket.shutdown(socket.SHUT_RDWR)
    handler.hang_up()


@pytest.mark.parametrize("retries", [0, 2])
def test_a_request_that_kills_workers_reaches_no_more_than_its_retries_allow(stage, fake, retries):
    router = stage.serve("--max-retries", retries, "--threads", 1, "--policy", "round-robin")
    workers = [fake(router, f"w{n}", {COMPLETIONS: dies_of_poison}) for n in range(8)]
    for _ in workers:  # leaves a kept connection to each
        assert router.post(COMPLETIONS, PROMPT).status == 200

    assert router.post(COMPLETIONS, PROMPT | {"user": "poison"}).status == 502
    assert sum(b"poison" in request.body for worker in workers for request in worker.received) == 1 + retries
    assert router.post(COMPLETIONS, PROMPT).status == 200


@pytest.mark.parametrize(
    ("flags", "status"), [([], 401), ([], 403), (["--guard-queries"], 401), (["--guard-queries"], 429)]
)
def test_a_refused_request_does_not_tell_whether_its_prompt_is_cached(stage, fake, flags, status):
    router = stage.serve(*flags, env={"KVATLAS_TOKEN": "admin", "KVATLAS_ENGINE_API_KEY": "key"})
    worker = fake(None, routes={COMPLETIONS: lambda h: h.reply(200 if h.headers["Authorization"] else status, {})})
    register(router, "w", worker.url, headers=ADMIN)
    for expected in ("0", "96"):
        reply = router.post(COMPLETIONS, PROMPT, headers={"Authorization": "Bearer key"})
        assert reply.headers["x-kvatlas-cached-tokens"] == expected

    refused = router.post(COMPLETIONS, PROMPT)
    assert refused.status == status and refused.headers["x-request-id"]
    assert not any(name in refused.headers for name in CHOICE_HEADERS)


def test_guarded_scores_are_not_shown_by_a_shadow_proxy_either(stage, fake):
    router = stage.serve("--shadow", "--guard-queries", env={"KVATLAS_TOKEN": "admin"})
    register(router, "w", fake(None).url, headers=ADMIN)
    stranger = router.post(COMPLETIONS, PROMPT)
    assert stranger.json == {"shadow": True}
    assert not any(name in stranger.headers for name in CHOICE_HEADERS)
    assert router.post(COMPLETIONS, PROMPT, headers=ADMIN).json["cached_tokens"] == 96
