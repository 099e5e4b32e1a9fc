"""The proxy in front of a real vLLM with Qwen's vocabulary and templates, and its events.

A hit is predicted from the blocks that vLLM has announced, so a prediction is exact only if the tokens are right.
"""

import base64
import io
import random

import pytest
from chats import APIS, hit_of, text, tools, turns
from harness import Stage, eventually, request
from PIL import Image
from real_parts import BLOCK, EVENTS, REPLAY, URL, qwen_encoding, start_vllm
from service_api import await_exact, workers
from streams import metric

CHAT = "/v1/chat/completions"


def running_vllm(folder, *flags, **model):
    stage = Stage(folder)
    try:
        yield start_vllm(stage, "--enable-scale-out", *flags, **model)
    finally:
        for process in stage.processes:
            process.stop()
        stage.close()


@pytest.fixture
def router(stage):
    patience = ("--tokenizer-timeout", 120, "--health-timeout", 120)
    router = stage.serve("--model", "m", "--workers", f"w={URL}+{EVENTS}+{REPLAY}", *patience)
    await_exact(router, "w")
    return router


def count(router, name):
    return metric(router, f"kvatlas_tokenizer_{name}_total")


def send(router, path, body):
    """Asserts that the hit was as predicted. Returns the prompt's length and its hit once its blocks are indexed."""

    def indexed():
        return workers(router)["w"]["ranks"][0]["blocks"]["gpu"]

    before = indexed()
    reply = router.post(path, {"model": "m"} | body, timeout=1200)
    assert reply.status == 200, reply.body
    length, hit = hit_of(reply)
    assert int(reply.headers["x-kvatlas-cached-tokens"]) == hit
    eventually(lambda: indexed() >= before + (length - 1) // BLOCK - hit // BLOCK)
    return length, hit


class TestText:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def vllm(cls, tmp_path_factory):
        parsers = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
        yield from running_vllm(tmp_path_factory.mktemp("vllm"), *parsers, "--exclude-tools-when-tool-choice-none")

    @pytest.mark.parametrize("calls", [0, 3])
    @pytest.mark.parametrize("path", APIS)
    def test_a_long_chat_has_every_hit_predicted_for_a_quarter_of_the_work(self, router, path, calls):
        system = text(random.Random(0), 140_000)
        system = qwen_encoding().decode(qwen_encoding().encode(system, allowed_special="all")[:30_000])
        rng = random.Random(f"{path} {calls}")
        functions = tools(rng, 4 * calls)
        requests = list(turns(rng, system, size=400, reasoning=True, calls=calls))
        lengths, hits = zip(*(send(router, path, APIS[path](each, functions)) for each in requests), strict=True)
        share = count(router, "engine_tokens") / sum(lengths)
        print(f"{path}, {calls} calls: {share:.1%} of {sum(lengths)} tokens, {count(router, 'checks'):.0f} checks")
        assert min(hits[1:]) > 30_000 and count(router, "failed_checks") == 0 and share <= 1 / 4
        assert send(router, path, APIS[path](requests[-1], functions))[1] >= lengths[-1] - BLOCK

    @pytest.mark.parametrize(
        "fields",
        [
            {"tool_choice": "none"},
            {"truncate_prompt_tokens": 200},
            {"truncate_prompt_tokens": 200, "truncation_side": "right"},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ],
    )
    def test_what_tokenize_ignores_is_still_predicted(self, router, fields):
        rng = random.Random(str(fields))
        functions = tools(rng, 2)
        for messages in turns(rng, text(rng, 6000), count=4):
            for _ in range(2):
                _, hit = send(router, CHAT, APIS[CHAT](messages, functions) | fields)
            assert hit > 0

    def test_token_ids_are_routed_by_their_prefix(self, router):
        body = {"token_ids": list(range(1000, 1200)), "sampling_params": {"max_tokens": 1}}
        assert [send(router, "/inference/v1/generate", body)[1] for _ in range(2)] == [0, 192]


def picture(rng, **fields):
    file = io.BytesIO()
    Image.frombytes("RGB", (32, 32), rng.randbytes(3 * 32 * 32)).save(file, "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    return {"role": "user", "content": [image | fields, {"type": "text", "text": text(rng, 300)}]}


class TestImages:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def vllm(cls, tmp_path_factory):
        flags = ("--max-model-len", 8192, "--skip-mm-profiling", "--compilation-config", '{"custom_ops": ["none"]}')
        yield from running_vllm(tmp_path_factory.mktemp("vllm"), *flags, template_name="qwen2_5_vl", sees=True)

    @pytest.mark.parametrize("with_ids", [False, True])
    def test_a_chat_matches_through_its_images_and_no_further_than_one_that_differs(self, router, with_ids):
        rng = random.Random(with_ids)
        chat, lengths = [{"role": "system", "content": text(rng, 5000)}], [0]
        for n in range(6):
            chat += [{"role": "assistant", "content": text(rng, 100)}] * (n > 0)
            chat += [picture(rng, **({"uuid": f"photo-{n}"} if with_ids else {}))]
            length, hit = send(router, CHAT, APIS[CHAT](chat))
            assert hit == lengths[-1] // BLOCK * BLOCK
            lengths.append(length)
        assert count(router, "remembered_tokens") > 0 and count(router, "failed_checks") == 0
        chat[5]["content"][0] = picture(rng)["content"][0]
        assert lengths[2] - BLOCK < send(router, CHAT, APIS[CHAT](chat))[1] < lengths[3] - 64

        rendered = request("POST", f"{URL}{CHAT}/render", {"model": "m"} | APIS[CHAT](chat)).json
        length, hit = send(router, "/inference/v1/generate", rendered)
        assert hit > length - BLOCK - 1
