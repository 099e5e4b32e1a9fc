"""timing.py LOCK: times the connector beside a plain vLLM and vLLM's OffloadingConnector, and checks its targets.

Five servers of the 8B shape share one GPU and take turns, so it needs about 130 GB of GPU memory, 80 GB of host memory
and 10 GB in the temporary folder. Once they are up, it waits for an exclusive lock on the file LOCK.
"""

import fcntl
import http.client
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import Stage, eventually
from servers import Server, answer_of, random_prompt, with_kvatlas

LENGTHS = (8000, 32000)
HOST_GB = 12
HITS, RECOMPUTES, DECODE_ROUNDS = 11, 5, 8
BATCH, PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64, 320


def with_offloading(**more):
    settings = {"cpu_bytes_to_use": HOST_GB * 10**9} | more
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    return "--kv-transfer-config", json.dumps(config)


def start(stage):
    nats = stage.nats()
    stage.serve("--nats", nats.url)
    disk = {"disk_cache_gb": 10, "disk_dir": str(stage.folder / "disk"), "disk_filter": False}
    # The servers that decode have the larger cache.
    flags = {
        "plain": (8, ()),
        "kvatlas": (8, with_kvatlas(host_cache_gb=HOST_GB, nats=nats.url, worker="host")),
        "offloading": (8, with_offloading()),
        "offloading, sync": (5, with_offloading(sync_load_budget_bytes=HOST_GB * 10**9)),
        "kvatlas, disk": (5, with_kvatlas(**disk, nats=nats.url, worker="disk")),
    }
    common = ("--max-model-len", 32768, "--max-num-seqs", BATCH, "--kv-cache-memory-bytes")
    servers = {
        name: Server(stage, "8b", lambda _, gb=gb, own=own: (*common, gb * 10**9, *own))
        for name, (gb, own) in flags.items()
    }
    return {name: server.wait_until_ready() for name, server in servers.items()}


def timed(server, prompt):
    """The milliseconds until the answer of one token has arrived, and that answer."""
    body = json.dumps(server.body(prompt, 1, logprobs=2)).encode()
    started = time.perf_counter()
    reply = server.post("/v1/completions", body)
    return (time.perf_counter() - started) * 1000, answer_of(reply)


def beside_a_decode(server, action):
    """Runs `action` while the server streams tokens to another request."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    body = server.body(random_prompt("8b", 16), 2000, stream=True)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    stream = connection.getresponse()
    stream.readline()
    try:
        return action()
    finally:
        stream.close()
        connection.close()


def time_hits(servers, length):
    prompt, times, gpu_hits = random_prompt("8b", length), {}, {}

    def note(name, milliseconds):
        times.setdefault(name, []).append(milliseconds)

    for name, server in servers.items():
        server.empty_gpu(and_tiers=name != "plain")
        timed(server, prompt)
        gpu_hits[name] = timed(server, prompt)[1]
    disk = servers["kvatlas, disk"]
    written = disk.tier("capacity_blocks", "disk")
    # A request makes the engine take the step that updates its metrics.
    eventually(lambda: timed(disk, [5, 6]) and disk.tier("available_blocks", "disk") == written, timeout=120)
    eventually(lambda: timed(disk, [5, 6]) and disk.tier("tokens_per_second", "disk") > 0)

    for _ in range(HITS):
        note("GPU hit", timed(servers["plain"], prompt)[0])
        for name in ("kvatlas", "offloading", "offloading, sync"):
            servers[name].empty_gpu()
            milliseconds, answer = timed(servers[name], prompt)
            assert answer == gpu_hits[name], (name, answer, gpu_hits[name])
            note(f"host hit: {name}", milliseconds)
    for _ in range(RECOMPUTES):
        for name in ("kvatlas", "offloading"):
            server = servers[name]
            server.empty_gpu()
            milliseconds, answer = beside_a_decode(server, lambda server=server: timed(server, prompt))
            assert answer.cached == gpu_hits[name].cached
            note(f"host hit beside a decode: {name}", milliseconds)
        for name, label in (("plain", "recomputed"), ("kvatlas, disk", "on disk: kvatlas")):
            servers[name].empty_gpu()
            note(label, timed(servers[name], prompt)[0])

    print(f"\nTTFT at {length} tokens, in ms: median (least to most)")
    for name, values in times.items():
        print(f"  {name:40}{statistics.median(values):8.1f} ({min(values):.1f} to {max(values):.1f})")
    rates = {tier: disk.tier("tokens_per_second", tier) for tier in ("prefill", "disk")}
    rates["host"] = servers["kvatlas"].tier("tokens_per_second", "host")
    blocks = {name: disk.tier(f"{name}_blocks_total", "disk") for name in ("hit", "passed_over")}
    print(f"  tokens a second, as measured by the connector: {rates}; disk blocks so far: {blocks}", flush=True)
    return {name: statistics.median(values) for name, values in times.items()}


def time_decoding(servers):
    """Returns each connector's loss of throughput, as its mean over the rounds and the standard error of that."""
    names, seconds = ["plain", "kvatlas", "offloading"], {}
    for turn in range(-1, DECODE_ROUNDS):
        # Prompts of one length would all fill their blocks in the same step, which real requests do not.
        prompts = [random_prompt("8b", PROMPT_TOKENS // 2 + n % PROMPT_TOKENS) for n in range(BATCH)]
        for name in names[turn % 3 :] + names[: turn % 3]:
            body = json.dumps(servers[name].body(prompts, OUTPUT_TOKENS)).encode()
            started = time.perf_counter()
            reply = servers[name].post("/v1/completions", body)
            if turn >= 0:
                seconds.setdefault(name, []).append(time.perf_counter() - started)
            assert reply.json["usage"]["completion_tokens"] == BATCH * OUTPUT_TOKENS
    print(f"\nDecoding with no hits: {DECODE_ROUNDS} rounds of {BATCH} requests for {OUTPUT_TOKENS} tokens")
    losses = {}
    for name in names:
        each = [1 - plain / own for plain, own in zip(seconds["plain"], seconds[name], strict=True)]
        mean, error = losses[name] = statistics.mean(each), statistics.stdev(each) / len(each) ** 0.5
        rate = BATCH * OUTPUT_TOKENS / statistics.mean(seconds[name])
        rounds = " ".join(f"{value:.2f}" for value in seconds[name])
        print(
            f"  {name:12}{rate:8.0f} tokens a second, {mean:+.2%} lost (standard error {error:.2%}); s: {rounds}",
            flush=True,
        )
    return losses


def missed_targets(ttft, losses):
    longest = ttft[max(LENGTHS)]
    if longest["host hit: kvatlas"] > 0.85 * min(
        longest["host hit: offloading"], longest["host hit: offloading, sync"]
    ):
        yield "a host hit is not 15% quicker than OffloadingConnector's"
    for length, times in ttft.items():
        for name in ("host hit: kvatlas", "on disk: kvatlas"):
            if times[name] > 1.05 * times["recomputed"]:
                yield f"{name} is over 5% slower than recomputing, at {length} tokens"
    if losses["kvatlas"][0] >= 0.02:
        yield "the connector costs 2% or more of decoding throughput"


def main():
    with tempfile.TemporaryDirectory() as folder, open(sys.argv[1], "w") as lock:
        stage = Stage(Path(folder))
        try:
            servers = start(stage)
            print("the servers are up", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
            ttft = {length: time_hits(servers, length) for length in LENGTHS}
            missed = list(missed_targets(ttft, time_decoding(servers)))
        except BaseException:
            stage.close()
            raise
        for server in servers.values():
            server.process.stop()
        for process in stage.processes:
            process.kill()
    sys.exit("\n".join(f"missed: {target}" for target in missed) or None)


if __name__ == "__main__":
    main()
