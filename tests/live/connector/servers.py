"""Starts real vLLM servers with random weights: on the GPU if KVATLAS_TEST_GPU is set, and otherwise on the CPU."""

import json
import os
import random
import re
import sys
from typing import NamedTuple

import psutil
from harness import eventually, free_port, request
from models import MODELS, write_model

ON_GPU = bool(os.environ.get("KVATLAS_TEST_GPU"))
CONNECTOR = {"kv_connector": "KvatlasConnector", "kv_connector_module_path": "kvatlas.vllm", "kv_role": "kv_both"}
CPU_FLAGS = (
    *("--dtype", "float32", "--enforce-eager", "--worker-cls", "cpu_worker.Worker", "--block-size", 32),
    *("--kernel-config", '{"enable_jit_warmup": false}', "--distributed-executor-backend", "uni"),
)
# Several servers share the GPU, and each is told the size of its cache.
GPU_FLAGS = ("--gpu-memory-utilization", 0.05)


class Answer(NamedTuple):
    tokens: list[str]
    logprobs: list[float]
    margins: list[float]
    """How far each token's logprob was ahead of the next best."""
    cached: int


def with_kvatlas(**settings):
    return "--kv-transfer-config", json.dumps(CONNECTOR | {"kv_connector_extra_config": settings})


def random_prompt(model, length, dice=random):
    return dice.choices(range(10, MODELS[model]["vocab_size"]), k=length)


class Server:
    def __init__(self, stage, model, flags, env=None):
        """`flags` is a function of the server's URL. Call wait_until_ready() before anything else."""
        self.model, port = model, free_port()
        self.url = f"http://127.0.0.1:{port}"
        folder = stage.folder / model  # peers need the same path
        if not folder.exists():
            write_model(model, folder)
        self.process = stage.start(
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder),
            *("--served-model-name", model, "--host", "127.0.0.1", "--port", port, "--load-format", "dummy"),
            *("--worker-extension-cls", "worker_extension.Extension", "--enable-prompt-tokens-details"),
            *("--enable-prefix-caching", "--disable-uvicorn-access-log", *(GPU_FLAGS if ON_GPU else CPU_FLAGS)),
            *flags(self.url),
            env={"VLLM_ENGINE_READY_TIMEOUT_S": "1200"} | (env or {}),
        )

    def wait_until_ready(self):
        def is_up():
            assert self.process.child.poll() is None, self.process.log[-8000:]
            try:
                return request("GET", f"{self.url}/health").status == 200
            except OSError:
                return False

        eventually(is_up, timeout=1200)
        self.post("/collective_rpc", {"method": "draw_weights"})
        return self

    def post(self, path, body=None):
        reply = request("POST", self.url + path, body, timeout=900)
        assert reply.status == 200, reply.body
        return reply

    def signal_engine(self, number):
        """Signals the server and every process under it."""
        family = psutil.Process(self.process.child.pid)
        for process in [*family.children(recursive=True), family]:
            process.send_signal(number)

    def overwrite_kv(self):
        self.post("/collective_rpc", {"method": "overwrite_kv"})

    def empty_gpu(self, and_tiers=False):
        """vLLM refuses a reset while it holds any block, as it does for a step after a request has ended."""
        path = "/reset_prefix_cache" + ("?reset_external=true" if and_tiers else "")
        eventually(lambda: b"false" not in self.post(path).body, timeout=120)
        self.overwrite_kv()

    def metric(self, name, label=""):
        text = request("GET", f"{self.url}/metrics").body.decode()
        return sum(map(float, re.findall(rf"^{name}{{[^}}]*{label}[^}}]*}} (\S+)", text, re.MULTILINE)))

    def tier(self, name, tier):
        return self.metric(f"kvatlas_tier_{name}", f'tier="{tier}"')

    def body(self, prompt, max_tokens, **more):
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        } | more

    def complete(self, prompt, max_tokens=8):
        return answer_of(self.post("/v1/completions", self.body(prompt, max_tokens, logprobs=2)))


def answer_of(reply):
    assert reply.status == 200, reply.body
    found = reply.json["choices"][0]["logprobs"]
    margins = [max(top.values()) - min(top.values()) for top in found["top_logprobs"]]
    cached = (reply.json["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return Answer(found["tokens"], found["token_logprobs"], margins, cached)
