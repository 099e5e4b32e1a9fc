"""The chart with real vLLM servers, which run on the CPU with a tiny model."""

import signal

import pytest
from envoy_setup import envoy_command, envoy_config
from harness import eventually, free_port
from release import GATEWAYS, chat
from service_api import choosable, scores, warnings, workers
from streams import metric, usage_of
from vllm_servers import CPU_FLAGS, CPU_VARIABLES, make_model, random_text, vllm_serve

CHAT = "/v1/chat/completions"


@pytest.fixture
def fleet(node, tmp_path, monkeypatch):
    """The chart's values for one worker."""
    make_model(tmp_path)
    monkeypatch.setitem(node.programs, "vllm/vllm-openai", lambda words: [*vllm_serve(), *words])
    env = [{"name": name, "value": value} for name, value in CPU_VARIABLES.items()]
    vllm = {"enabled": True, "replicas": 1, "args": list(map(str, CPU_FLAGS)), "env": env}
    return {"model": str(tmp_path / "model"), "vllm": vllm, "drainSeconds": 90}


def hits(send, model, text):
    """The hit that the router predicted, and the one that vLLM reports."""
    reply = send(CHAT, chat(model, text, 2))
    details = usage_of(reply)["prompt_tokens_details"] or {}
    return int(reply.headers["x-kvatlas-cached-tokens"]), details.get("cached_tokens", 0)


def test_the_router_alone_finds_vllm_and_rollouts_cut_no_stream(release, fleet):
    release.install(fleet)
    model, text = fleet["model"], random_text(300)
    eventually(lambda: choosable(release, model_name=model))
    assert [hits(release.post, model, text) for _ in range(2)] == [(0, 0), (288, 288)]
    tokens = list(f"user: {text}".encode())

    with release.streaming(release.post, chat(model, "Hello", 3000), users=2):
        release.kubectl("rollout", "restart", "deployment", "kvatlas")
        release.await_rollout()
        (router,) = release.pods("router")
        assert "from peer" in router.log and list(scores(release, tokens, model_name=model).values()) == [288]

        (old,) = release.pods("vllm")
        release.kubectl("rollout", "restart", "deployment", "kvatlas-vllm")
        release.await_rollout()
    assert old.processes["vllm"].returncode != -signal.SIGKILL and metric(release, "kvatlas_proxy_retries_total") == 0
    assert set(workers(release)) == {pod.name for pod in release.pods("vllm")}
    assert [hits(release.post, model, text) for _ in range(2)] == [(0, 0), (288, 288)]


def test_envoy_and_the_picker_predict_the_hits_of_busy_servers_with_relays(release, fleet, stage):
    fleet["vllm"]["replicas"] = 2
    release.install(fleet | {"nats": {"enabled": True}, "relays": {"enabled": True}})
    model, texts = fleet["model"], [random_text(300) for _ in range(8)]
    eventually(lambda: len(choosable(release, model_name=model)) == 2)
    for text in texts:
        hits(release.post, model, text)

    # The picker comes to a fleet that is warm already.
    picker = {"picker": {"enabled": True}, "networkPolicy": GATEWAYS}
    release.install(fleet | picker | {"nats": {"enabled": True}, "relays": {"enabled": True}})
    port = free_port()
    config = envoy_config(port, 9002, [8001, 8002], release.authority.cert)
    for pod, old_port in zip(release.pods("vllm"), (8001, 8002), strict=True):
        config = config.replace(f"127.0.0.1, port_value: {old_port}", f"{pod.addresses[0]}, port_value: 8000")
    envoy = stage.start(
        *envoy_command(config.replace("127.0.0.1, port_value: 9002", f"{release.address}, port_value: 9002")), port=port
    )
    eventually(lambda: envoy.get("/v1/models").status == 200)
    with release.streaming(envoy.post, chat(model, "Hello", 100), users=2):
        assert [hits(envoy.post, model, text) for text in texts] == [(288, 288)] * len(texts)
    assert not warnings(release)
