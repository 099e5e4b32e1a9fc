"""vLLM's server with a small real model, the connector, a broker and the router."""

import json
import os
import re
import sys

import pytest
from harness import Stage, eventually, free_port

BLOCK = 32
STORY = "The lighthouse keeper wrote down each ship that passed: the Heron, the Plover, the Tern and the Gannet. "


def start_vllm(stage, *flags):
    port = free_port()
    vllm = stage.start(
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--port", port),
        *("--model", os.environ["KVATLAS_TEST_MODEL"], "--served-model-name", "smol", "--dtype", "float32"),
        *("--enforce-eager", "--worker-cls", "cpu_worker.Worker", "--kernel-config", '{"enable_jit_warmup": false}'),
        *("--max-model-len", 192, "--max-num-seqs", 4, "--max-num-batched-tokens", 192, "--block-size", BLOCK),
        *("--kv-cache-memory-bytes", 64 << 20, "--num-gpu-blocks-override", 7, "--enable-prompt-tokens-details"),
        *flags,
        env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ENGINE_READY_TIMEOUT_S": "1200"},
    )
    vllm.port, vllm.url = port, f"http://127.0.0.1:{port}"
    eventually(vllm._accepts, timeout=1200)
    eventually(lambda: vllm.get("/health", timeout=1200).status == 200)
    return vllm


def complete(vllm, tokens, max_tokens=12):
    body = {"model": "smol", "prompt": tokens, "temperature": 0, "max_tokens": max_tokens}
    reply = vllm.post("/v1/completions", body, timeout=600).json
    return reply["choices"][0]["text"], (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def hits(vllm, tier):
    found = re.search(rf'kvatlas_tier_hit_blocks_total{{.*tier="{tier}"}} (\S+)', vllm.get("/metrics").body.decode())
    return float(found[1])


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A prompt, and the answer of a server without the connector."""
    stage = Stage(tmp_path_factory.mktemp("plain"))
    try:
        return ask_plainly(stage)
    finally:
        stage.close()


def ask_plainly(stage):
    plain = start_vllm(stage)
    # The answer lies only in the blocks that will be loaded.
    text = "The password is 'marmalade 7319'. " + STORY * 3 + "He had not forgotten it. The password is '"
    prompt = plain.post("/tokenize", {"model": "smol", "prompt": text}).json["tokens"]
    answer, _ = complete(plain, prompt)
    assert "marmalade 7319" in answer and len(prompt) > 2 * BLOCK
    plain.stop()
    return prompt, answer


@pytest.mark.parametrize("ranks", [1, 3])  # The model has three KV heads.
def test_a_prompt_comes_back_from_the_host_and_after_a_restart_from_disk(stage, tmp_path, reference, ranks):
    prompt, answer = reference
    hit = (len(prompt) - 1) // BLOCK * BLOCK
    nats = stage.nats()
    router = stage.serve("--nats", nats.url)
    settings = {"host_cache_gb": 0.05, "disk_cache_gb": 0.1, "disk_dir": str(tmp_path), "nats": nats.url, "worker": "w"}
    connector = {"kv_connector": "KvatlasConnector", "kv_connector_module_path": "kvatlas.vllm", "kv_role": "kv_both"}
    flags = ("--kv-transfer-config", json.dumps(connector | {"kv_connector_extra_config": settings}))
    flags += ("--tensor-parallel-size", ranks)

    def router_sees(gpu, cpu, disk):
        def tiers():
            found = router.post("/query", {"model_name": "smol", "token_ids": prompt[:hit]}).json.get("instances", {})
            return [found.get("w", {}).get(tier, 0) for tier in ("gpu", "cpu", "disk")]

        eventually(lambda: tiers() == [gpu, cpu, disk], timeout=120)
        eventually(lambda: '"exact"' in router.get("/workers").body.decode())

    vllm = start_vllm(stage, *flags)
    assert complete(vllm, prompt) == (answer, 0)
    router_sees(hit, hit, hit)
    complete(vllm, list(range(1000, 1180)), max_tokens=1)
    router_sees(0, hit, hit)
    assert complete(vllm, prompt) == (answer, hit)
    router_sees(hit, hit, hit)
    eventually(lambda: hits(vllm, "host") == hit // BLOCK)
    vllm.stop()

    vllm = start_vllm(stage, *flags)
    router_sees(0, 0, hit)
    assert complete(vllm, prompt) == (answer, hit)
    router_sees(hit, hit, hit)
    eventually(lambda: hits(vllm, "disk") == hit // BLOCK)
    vllm.stop()
