"""40-turn chats with a system prompt of 30,000 tokens, rendered by real templates and split by real vocabularies.

The worker renders as vLLM does, with `transformers`. Every turn's tokens must be right, and all that the worker
tokenizes for the router, the checks included, must come to at most a quarter of the prompts' tokens.
"""

import functools
import json
import random
import re

import pytest
from chats import has_tokens, text, tools, turns
from harness import eventually
from real_parts import qwen_encoding, template
from streams import metric
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

WITHOUT_TOOLS = ["cohere", "gemma3", "llama3", "phi3", "phi4", "smollm2"]
WITH_TOOLS = [
    *("deepseek_r1_distill", "deepseekv3", "deepseekv4_1_flash", "gemma4", "glm4moe", "glm4_7"),
    *("glm5_3", "gptoss", "inkling", "laguna", "lfm2", "lfm2_2_5"),
    *("llama3_1", "llama3_2", "mistral_large_4", "mistral_medium_3_5", "muse_glimmer", "muse_spark"),
    *("nemotron_3_nano", "nemotron_3_super", "olmo3_instruct", "olmo3_think", "phi4_mini", "qwen2_5"),
    *("qwen3", "qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_coder", "qwen3_thinking_2507"),
]
ONE_CALL_AT_A_TIME = ("gptoss", "llama3_1", "llama3_2")
HUB_VOCABULARIES = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
CASES = [("qwen", name, "talk") for name in WITHOUT_TOOLS + WITH_TOOLS] + [
    ("qwen", name, "agent") for name in WITH_TOOLS
]
CASES += [("smollm2", "smollm2", "talk"), ("smollm2", "qwen3", "agent"), ("gpt2", "llama3_1", "agent")]
CASES += [("gpt2", "glm4_7", "talk")]


def encoder(vocabulary, source):
    """A real vocabulary, with a token for each of the template's markers as the template's own model would have."""
    markers = sorted({"<s>", "</s>", *re.findall(r"<[|｜/]?[\w▁/]+[|｜]?>|\[/?[A-Z_]{4,}\]", source)})  # noqa: RUF001
    if vocabulary == "qwen":
        return functools.partial(qwen_encoding(markers).encode, allowed_special="all")
    tokenizer = Tokenizer.from_pretrained(HUB_VOCABULARIES[vocabulary])
    # GPT-2 stands for the models whose markers are ordinary text.
    tokenizer.add_special_tokens(markers if vocabulary != "gpt2" else [])
    return lambda prompt: tokenizer.encode(prompt, add_special_tokens=False).ids


class Worker:
    def __init__(self, vocabulary, name):
        self.name, self.source, self.tokenized = name, template(name), 0
        self.encode = functools.lru_cache(4)(encoder(vocabulary, self.source))

    def prepare(self, message):
        message = json.loads(json.dumps(message))
        if reasoning := message.get("reasoning_content"):
            message["reasoning"] = reasoning
        if self.name == "gptoss" and reasoning and "tool_calls" in message:
            message["content"] = ""
        # These templates join a call's arguments to a string as they are.
        parses_arguments = self.name not in ("deepseekv3", "deepseek_r1_distill")
        for call in message.get("tool_calls", []) * parses_arguments:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message

    def tokens(self, body):
        (prompt,), _ = render_jinja_template(
            [list(map(self.prepare, body["messages"]))],
            tools=body.get("tools"),
            chat_template=self.source,
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token="</s>",
        )
        return self.encode(prompt)

    def tokenize(self, handler):
        try:
            tokens = self.tokens(json.loads(handler.body))
        except Exception as error:
            return handler.reply(400, {"error": str(error)})
        self.tokenized += len(tokens)
        handler.reply(200, {"tokens": tokens})


@pytest.mark.parametrize(("vocabulary", "name", "kind"), CASES)
def test_a_long_chat_gets_the_right_tokens_for_a_quarter_of_the_work(stage, fake, vocabulary, name, kind):
    worker, rng = Worker(vocabulary, name), random.Random(f"{name} {kind}")
    router = stage.serve("--tokenizer-timeout", 60)
    fake(router, routes={"/tokenize": worker.tokenize}, block_size=1)
    system = text(rng, 100_000)
    while len(worker.encode(system)) < 30_000:
        system += text(rng, 2000)
    calls = 0 if kind == "talk" else 1 if name in ONE_CALL_AT_A_TIME else 3
    arguments = {"tools": tools(rng, 12)} if calls else {}
    total, wrong = 0, []
    for n, messages in enumerate(turns(rng, system, reasoning=True, calls=calls)):
        body = {"messages": messages} | arguments
        total += len(tokens := worker.tokens(body))
        wrong += [] if has_tokens(router, body, tokens) else [n]
    eventually(lambda: metric(router, "kvatlas_tokenizer_engine_tokens_total") == worker.tokenized)
    checks = metric(router, "kvatlas_tokenizer_checks_total")
    print(f"{worker.tokenized / total:.1%} of {total} tokens, with {checks:.0f} checks")
    assert not wrong and metric(router, "kvatlas_tokenizer_failed_checks_total") == 0
    # This template puts nothing between a user's words and a tool call, so they could merge and no edit is safe there.
    assert worker.tokenized <= total * (0.26 if (name, kind) == ("deepseekv3", "agent") else 0.25)
