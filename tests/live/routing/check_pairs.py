"""A real prefill worker and a real decode worker answer through the proxy as one server would."""

import json
import signal

import pytest
from harness import eventually, free_port, request
from servers import Server, answer_of, random_prompt
from service_api import active

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def start(stage, role):
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    flags = ("--max-model-len", 1024, "--kv-cache-memory-bytes", 16 << 20, "--chat-template", CHAT_TEMPLATE)
    side_channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return Server(stage, "llama", lambda _: (*flags, "--kv-transfer-config", json.dumps(config)), env=side_channel)


def transferred(server):
    return server.metric("vllm:prompt_tokens_by_source_total", 'source="external_kv_transfer"')


def test_a_pair_answers_as_one_server_does_and_survives_its_prefill_worker(stage):
    router = stage.serve()
    prefill, decode = start(stage, "kv_producer"), start(stage, "kv_consumer")
    for role, server in (("prefill", prefill), ("decode", decode)):
        server.wait_until_ready()
        body = {"instance_id": role, "model_name": "llama", "url": server.url, "role": role, "block_size": 32}
        assert router.post("/register", body).status == 201
    prompts = [random_prompt("llama", 500) for _ in range(3)]
    expected = [prefill.complete(prompt) for prompt in prompts]
    decode.overwrite_kv()

    def ask(prompt, expected):
        reply = router.post("/v1/completions", decode.body(prompt, 8, logprobs=2), timeout=600)
        answer = answer_of(reply)
        assert answer.tokens == expected.tokens and answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        return reply.headers.get("x-kvatlas-prefill-worker")

    assert ask(prompts[0], expected[0]) == "prefill"
    eventually(lambda: transferred(decode) >= 499)
    assert ask(prompts[0], expected[0]) is None  # the decode worker has it now

    for path, field, limit in (
        ("/v1/chat/completions", "messages", "max_completion_tokens"),
        ("/v1/messages", "messages", "max_tokens"),
        ("/v1/responses", "input", "max_output_tokens"),
    ):
        before, text = transferred(decode), " ".join(f"t{token}" for token in random_prompt("llama", 200))
        body = {"model": "llama", field: [{"role": "user", "content": text}], limit: 16, "stream": True}
        reply = router.post(path, body, timeout=600)
        assert reply.status == 200 and reply.headers["x-kvatlas-prefill-worker"] == "prefill", reply.body
        eventually(lambda before=before: transferred(decode) >= before + 199)

    # The proxy reads this status as a prefill worker's fault.
    first = prefill.body(prompts[2], 1, kv_transfer_params={"do_remote_decode": True})
    handoff = prefill.post("/v1/completions", first).json["kv_transfer_params"]
    prefill.signal_engine(signal.SIGKILL)
    late = decode.body(prompts[2], 8, kv_transfer_params=handoff)
    assert request("POST", f"{decode.url}/v1/completions", late, timeout=600).status == 500

    for prompt, answer in zip(prompts[1:], expected[1:], strict=True):
        assert ask(prompt, answer) is None
    eventually(lambda: not any(active(router).values()))
