"""Sends requests to a real vLLM server, whose events `serve` reads."""

import os
import shlex
import signal
import subprocess
from types import SimpleNamespace

import traffic
from fake_engine import Watched, predicted_hit, soon
from harness import eventually, free_port, request

REQUESTS, RECORDED = 200, 130


def test_predictions_equal_cached_tokens(stage):
    ports = [free_port() for _ in range(3)]
    url = f"http://127.0.0.1:{ports[0]}"
    source = SimpleNamespace(
        endpoint=f"tcp://127.0.0.1:{ports[1]}", replay_endpoint=f"tcp://127.0.0.1:{ports[2]}", dials=True
    )
    worker = Watched(stage.serve()).register(source)
    log = stage.folder / "vllm.log"
    command = [*shlex.split(os.environ["KVATLAS_VLLM_COMMAND"]), *map(str, ports)]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as server,
    ):

        def is_up():
            assert server.poll() is None, log.read_text()[-3000:]
            try:
                return request("GET", f"{url}/health").status == 200
            except OSError:
                return False

        try:
            eventually(is_up, timeout=900)
            compare(url, source, worker)
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


def compare(url, source, worker):
    model = request("GET", f"{url}/v1/models").json["data"][0]["id"]
    payloads, served = [], []

    def complete(tokens, length):
        body = {"model": model, "prompt": tokens, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        usage = request("POST", f"{url}/v1/completions", body).json["usage"]
        # The engine's thread answers replays before it sends what is queued, so only a second answer is complete.
        for _ in range(2):
            payloads.extend(traffic.replayed(source.replay_endpoint, len(payloads)))
        soon(lambda: worker.status()["batches"] == len(payloads))
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    for number, record in enumerate(traffic.requests(REQUESTS)):
        if number == 10:
            assert request("POST", f"{url}/reset_prefix_cache").status == 200
            complete([1, 2, 3], 1)  # the clear goes out with the next step
        predicted = predicted_hit(worker.score(record["token_ids"]), record, worker.status()["block_size"] or 1)
        served.append((record, len(payloads)))
        record["cached_tokens"] = complete(record["token_ids"], 1 + number % 4 * 6)
        assert predicted == record["cached_tokens"], record

    status, hits = worker.status(), sum(record["cached_tokens"] > 0 for record, _ in served)
    assert status["state"] == "exact" and status["removed_blocks"] > 0 and hits > REQUESTS / 4
    name = "vllm-" + request("GET", f"{url}/version").json["version"].split("+")[0]
    traffic.save_frames(name, served[:RECORDED], payloads)
    traffic.report(f"{name}: {REQUESTS} of {REQUESTS} exact, {hits} hits, {status['removed_blocks']} evictions")
