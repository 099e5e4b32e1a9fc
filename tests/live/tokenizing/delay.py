"""Measures the delay that the proxy adds to a turn of a long chat. Prints one JSON object.

A real vLLM with Qwen's vocabulary and Qwen3's template is the tokenizer. A mock engine is the worker, so that no
prefill hides the delay. Each request goes once straight to the worker and once through the proxy, and the difference
counts. For comparison, the same request is sent with a new salt, for which the proxy remembers nothing and tokenizes
all of it.
"""

import argparse
import http.client
import json
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from chats import text, turns
from harness import Process, Stage
from real_parts import URL, qwen_encoding, start_vllm
from service_api import register


class Client:
    def __init__(self, server: Process) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port)

    def milliseconds(self, body: dict[str, object]) -> float:
        data = json.dumps(body).encode()
        start = time.perf_counter()
        self.connection.request("POST", "/v1/chat/completions", data, {"Content-Type": "application/json"})
        reply = self.connection.getresponse()
        content = reply.read()
        if reply.status != 200:
            raise SystemExit(f"a request failed: {content!r}")
        return (time.perf_counter() - start) * 1000


def cpu_milliseconds(process: Process) -> float:
    """From the process's own CPU clock, which a busy machine disturbs less."""
    return time.clock_gettime((~process.child.pid << 3) | 2) * 1000


def summary(times: list[float]) -> dict[str, float]:
    deciles = statistics.quantiles(times, n=10)
    return {"median": round(statistics.median(times), 1), "p10": round(deciles[0], 1), "p90": round(deciles[8], 1)}


def measure(stage: Stage, options: argparse.Namespace) -> dict[str, object]:
    vllm = start_vllm(stage)
    worker = stage.mock_engine("w", "--no-delay", "--cache-tokens", 1 << 24)
    router = stage.serve("--tokenizer-url", URL, "--tokenizer-timeout", 60)
    register(router, "w", url=worker.url, block_size=16)
    direct, proxied = Client(worker), Client(router)

    rng, encoding = random.Random(0), qwen_encoding()
    requests = turns(rng, text(rng, 110_000), count=10**6, size=options.message_bytes)
    tokens = 0
    while tokens < options.tokens:
        messages = [next(requests) for _ in range(4)][-1]
        tokens = len(encoding.encode("".join(each["content"] for each in messages), allowed_special="all"))
    proxied.milliseconds({"model": "m", "messages": messages, "max_tokens": 1})

    figures: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in ("later_turn", "whole")}
    for turn in range(options.turns):
        body = {"model": "m", "messages": next(requests), "max_tokens": 1}
        for name, sent in (("later_turn", body), ("whole", body | {"cache_salt": f"turn-{turn}"})):
            # The worker holds the prompt for both timed requests.
            direct.milliseconds(sent)
            before = cpu_milliseconds(router), cpu_milliseconds(vllm)
            through_proxy = proxied.milliseconds(sent)
            figures[name]["router_cpu_ms"].append(cpu_milliseconds(router) - before[0])
            figures[name]["vllm_cpu_ms"].append(cpu_milliseconds(vllm) - before[1])
            figures[name]["added_ms"].append(through_proxy - direct.milliseconds(sent))
            time.sleep(options.pause)
    ratio = statistics.median(figures["whole"]["added_ms"]) / statistics.median(figures["later_turn"]["added_ms"])
    report = {name: {what: summary(times) for what, times in each.items()} for name, each in figures.items()}
    return {"tokens": tokens, "messages": len(messages), **report, "ratio": round(ratio, 1), "load": os.getloadavg()[0]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run check tokenizing-delay", description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000, help="the chat's length before the first timed turn")
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--message-bytes", type=int, default=1000, help="the most that one message holds")
    parser.add_argument("--pause", type=float, default=0.2, help="seconds between requests")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(Path(folder))
        try:
            print(json.dumps(measure(stage, options)))
        finally:
            for process in stage.processes:
                process.stop()


if __name__ == "__main__":
    main()
