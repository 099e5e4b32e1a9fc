"""Starts real vLLM servers on the CPU, with a tiny model that has a token for each character."""

import os
import random
import string
import subprocess
from pathlib import Path

from harness import eventually, request

BLOCK = 32
CPU_FLAGS = (
    *("--distributed-executor-backend", "uni", "--load-format", "dummy", "--dtype", "float32", "--enforce-eager"),
    *("--worker-cls", "cpu_worker.Worker", "--kernel-config", '{"enable_jit_warmup": false}', "--max-num-seqs", 8),
    *("--block-size", BLOCK, "--kv-cache-memory-bytes", 16 << 20),
)
CPU_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ENGINE_READY_TIMEOUT_S": "1200",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # set to anything, it lets the ranks share a NUMA node
}


def vllm_serve():
    return [os.environ["KVATLAS_VLLM_PYTHON"], "-m", "vllm.entrypoints.cli.main", "serve"]


def make_model(folder):
    subprocess.run([os.environ["KVATLAS_VLLM_PYTHON"], Path(__file__).with_name("make_model.py"), folder], check=True)


def start_vllm(stage, url, *flags, env=None):
    """Serves the model in the stage's folder."""
    return stage.start(
        *(*vllm_serve(), stage.folder / "model", "--host", "127.0.0.1", "--port", url.rpartition(":")[2]),
        *(*CPU_FLAGS, "--enable-prompt-tokens-details", *flags),
        env=CPU_VARIABLES | (env or {}),
    )


def await_health(stage, urls):
    def are_up():
        for process in stage.processes:
            assert process.child.poll() is None, process.log[-5000:]
        try:
            return all(request("GET", f"{url}/health").status == 200 for url in urls)
        except OSError:
            return False

    eventually(are_up, timeout=1000)


def random_text(length):
    return "".join(random.choices(string.ascii_lowercase, k=length))


def hits(reply):
    """The hit that the router predicted, and the one that vLLM reports."""
    details = reply.json["usage"]["prompt_tokens_details"] or {}
    return int(reply.headers["x-kvatlas-cached-tokens"]), details.get("cached_tokens", 0)
