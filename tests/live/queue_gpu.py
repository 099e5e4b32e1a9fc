"""Runs agents against vLLM servers that share one GPU, with the queue and without it.

The fleet is that of the routing benchmark, made smaller: prompts and caches shrink alike, and the agents' pauses shrink
until the GPU's measured prefill rate stands for 8,000 tokens a second on each worker. Replies shrink by more, because
the servers take turns on the GPU, so that one's decoding takes time from another's prefill.
"""

import argparse
import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from fleet import Fleet, call, free_port
from routing import report, traffic
from routing.client import Client, Scale, play
from routing.compare import start_router
from routing.settings import CACHE_TOKENS, PREFILL_TOKENS_PER_S, all_settings

WORKERS, FEW, MANY = 4, 48, 100
SHRINK_PROMPTS, SHRINK_REPLIES = 8, 64
BLOCK = traffic.ID_TOKENS // SHRINK_PROMPTS
LONGEST_PROMPT = 300_000 // SHRINK_PROMPTS
# A Llama with 1.7 billion parameters. Its random weights give noise, but cost as much as real ones.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "max_position_embeddings": 131072,
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


def write_model(folder):
    """Its tokenizer has a token for each word of the prompts."""
    words = [word.strip() for word in traffic.WORDS]
    words += (f"w{n}" for n in range(MODEL["vocab_size"] - len(words)))
    vocabulary = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": "w0"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": vocabulary,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(MODEL))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


class VllmFleet(Fleet):
    """Stock vLLM servers, whose ZMQ events the router reads directly."""

    def start_engines(self, count):
        write_model(self.folder / "model")
        token_bytes = 4 * MODEL["num_hidden_layers"] * MODEL["num_key_value_heads"] * MODEL["head_dim"]
        for n in range(count):
            events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"ipc://{self.folder}/events-{n}"}
            port = free_port()
            engine = self.start(
                port,
                *(os.environ["KVATLAS_VLLM_PYTHON"], "-m", "vllm.entrypoints.cli.main", "serve", self.folder / "model"),
                *("--host", "127.0.0.1", "--port", port, "--served-model-name", "m", "--load-format", "dummy"),
                *("--kv-cache-memory-bytes", token_bytes * CACHE_TOKENS // SHRINK_PROMPTS, "--block-size", BLOCK),
                *("--gpu-memory-utilization", 0.15, "--max-model-len", LONGEST_PROMPT, "--max-num-seqs", 32),
                *("--max-num-batched-tokens", 8192, "-cc", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'),
                *("--enable-prompt-tokens-details", "--kv-events-config", json.dumps(events)),
                env={"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"},
            )
            # SIGKILL would leave its engine process behind.
            self.callback(lambda process=engine.process: (process.terminate(), process.wait(60)))
            self.engines.append(engine)
        for engine in self.engines:
            engine.wait_until(lambda url=engine.url: call(f"{url}/health") is not None, timeout_s=600)

    def start_kvatlas(self, *flags):
        workers = (f"w{n}={engine.url}+ipc://{self.folder}/events-{n}" for n, engine in enumerate(self.engines))
        return self.start_own("serve", "--model", "m", "--workers", ",".join(workers), *flags)


def measure_speed(fleet):
    """Keeps every engine busy with new prompts of the usual length, once to warm it up and once to time it."""

    def prefill(job):
        ids = tuple((job, n) for n in range(200))
        client = Client(fleet.engines[job % WORKERS].url, Scale(SHRINK_PROMPTS, SHRINK_REPLIES, 1), 0)
        record = client.send(traffic.Turn(0, len(ids) * traffic.ID_TOKENS, 1, ids), job)
        assert not record.failure, record.failure
        return record.prompt_tokens

    with ThreadPoolExecutor(3 * WORKERS) as pool:
        list(pool.map(prefill, range(3 * WORKERS)))
        start = time.monotonic()
        rate = sum(pool.map(prefill, range(3 * WORKERS, 15 * WORKERS))) / (time.monotonic() - start)
    print(f"The engines prefill {rate:,.0f} tokens a second together.", file=sys.stderr)
    return rate * SHRINK_PROMPTS / (WORKERS * PREFILL_TOKENS_PER_S)


def run(fleet, setting, sessions, count, scale, minutes):
    router = start_router(fleet, setting)
    router.wait_until_serving()
    time.sleep(1)  # The router has to be connected to every engine, to see that its cache is emptied.
    fleet.empty_caches()
    with ProcessPoolExecutor(1) as client:
        result = client.submit(play, router.url, sessions, count, scale, minutes * 60).result()
    router.process.kill()
    for engine in fleet.engines:
        engine.wait_until(
            lambda e=engine: e.metric("vllm:num_requests_running") + e.metric("vllm:num_requests_waiting") == 0
        )
    return result


def main():
    parser = argparse.ArgumentParser(prog="./run check queue-gpu", description=__doc__)
    parser.add_argument("--agent-trace", type=Path, metavar="FILE", help="in place of generated agents")
    parser.add_argument("--minutes", type=float, default=40, help="a run's length for the full-sized fleet")
    parser.add_argument("--peers", default="smg,vllm-router", metavar="NAME,...", help="settings of the benchmark")
    parser.add_argument("--mock", action="store_true", help="rehearse on mock engines")
    args = parser.parse_args()
    sessions = traffic.read_sessions(args.agent_trace) if args.agent_trace else traffic.generate_agents()
    build = Path(os.environ.get("KVATLAS_BUILD", Path(__file__).parents[2] / "build"))
    plan = [(count, name) for count in (MANY, FEW) for name in ("kvatlas/no-queue", "kvatlas")]
    plan += [(MANY, name) for name in args.peers.split(",") if name]
    runs = {}
    with (Fleet if args.mock else VllmFleet)(build, "6ms") as fleet:
        pace = {"cache_tokens": CACHE_TOKENS // SHRINK_PROMPTS, "prefill_rate": 40_000, "block_size": BLOCK}
        fleet.start_engines(WORKERS, **(pace if args.mock else {}))
        scale = Scale(SHRINK_PROMPTS, SHRINK_REPLIES, measure_speed(fleet))
        print(f"Time passes {scale.speed:.1f} times as fast.\n{report.HEADING}", flush=True)
        for count, name in plan:
            runs[count, name] = run(fleet, all_settings(scale, WORKERS)[name], sessions, count, scale, args.minutes)
            print(report.row(report.title(count), name, runs[count, name]), flush=True)
            print(json.dumps(runs[count, name]), file=sys.stderr)

    turns = {key: result["turns"] for key, result in runs.items()}
    for (_, name), result in runs.items():
        assert not (name.startswith("kvatlas") and result["failed"]), result["first_failure"]
    assert turns[MANY, "kvatlas/no-queue"] < turns[FEW, "kvatlas/no-queue"], "more agents caused no collapse"
    assert turns[MANY, "kvatlas"] > turns[FEW, "kvatlas/no-queue"], "the queue did not cure the collapse"
    assert turns[FEW, "kvatlas"] > 0.9 * turns[FEW, "kvatlas/no-queue"], "the queue held back a fleet that had room"


if __name__ == "__main__":
    main()
