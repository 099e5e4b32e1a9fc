"""Runs an engine's own cache and publisher classes, read by `serve` and by `relay` at once."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import traffic
from fake_engine import Watched, local_endpoint, predicted_hit, query_of, soon, start_relay

REQUESTS, RECORDED, LATE_START = 600, 100, 20


class Driver:
    def __init__(self, kind, variant, folder):
        self.source = SimpleNamespace(endpoint=f"ipc://{folder}/events", replay_endpoint=local_endpoint(), dials=False)
        script = Path(__file__).with_name(f"drive_{kind}.py")
        command = [os.environ[f"KVATLAS_{kind.upper()}_PYTHON"], "-B", script, variant]
        self.log = folder / "driver.log"
        with self.log.open("w") as log:
            self.child = subprocess.Popen(
                [*command, self.source.endpoint, self.source.replay_endpoint],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
            )
        self.version = self.reply()["version"]

    def reply(self):
        line = self.child.stdout.readline()
        assert line, self.log.read_text()[-3000:]
        reply = json.loads(line)
        self.batches = reply["batches"]
        return reply

    def send(self, request):
        print(json.dumps(request), file=self.child.stdin)
        return self.reply()["cached_tokens"]


def run(stage, kind, variant, allowed_excess=0):
    """`allowed_excess` is how far a prediction may lie above the hit. It may never lie below."""
    driver = Driver(kind, variant, stage.folder)
    broker = stage.nats()
    service = stage.serve("--nats", broker.url)
    direct, relayed = Watched(service, "direct"), Watched(service, "relayed")
    served, exact, hits = [], 0, 0
    with driver.child:
        for number, request in enumerate(traffic.requests(REQUESTS, [None, None, "a", "b"], [None, None, "fr", "law"])):
            if number == LATE_START:
                direct.register(driver.source, engine=kind)
                start_relay(stage, broker, driver.source, "--engine", kind, worker="relayed")
            if number % 250 == 70:
                driver.send({"kind": "reset"})
            if kind == "vllm" and number % 10 == 5 and len(request["token_ids"]) > 30:
                driver.send(request | {"image": {"id": f"{number:064x}"[::-1], "at": number % 20}})
            if number < LATE_START:
                driver.send(request)
                continue
            soon(lambda: direct.status()["batches"] == driver.batches)
            query = query_of(request)
            score = direct.score(**query)
            soon(lambda: relayed.status().get("blocks") == direct.status()["blocks"])
            soon(lambda query=query, score=score: relayed.score(**query) == score)
            served.append((request, driver.batches))
            request["cached_tokens"], predicted = driver.send(request), predicted_hit(score, request)
            assert 0 <= predicted - request["cached_tokens"] <= allowed_excess, request
            if predicted != request["cached_tokens"]:
                request["predicted_tokens"] = predicted
            exact += predicted == request["cached_tokens"]
            hits += request["cached_tokens"] > 0
        name = f"{kind}-{driver.version}" + ("" if variant == "plain" else f"-{variant}")
        traffic.save_frames(name, served[:RECORDED], traffic.replayed(driver.source.replay_endpoint))
        soon(lambda: direct.status()["state"] == relayed.status()["state"] == "exact")
        status = direct.status()
    assert hits > len(served) / 4 and status["removed_blocks"] > 100 and status["restarts"] == 0
    events = f"{status['removed_blocks']} evictions, skipped {status['skipped']}"
    traffic.report(f"{name}: {exact} of {len(served)} exact, {hits} hits, {events}")


@pytest.mark.parametrize("variant", ["plain", "bytes", "hybrid"])
def test_vllm(stage, variant):
    run(stage, "vllm", variant)


@pytest.mark.parametrize(("variant", "allowed_excess"), [("plain", 0), ("dynamo", 0), ("eagle", 16)])
def test_sglang(stage, variant, allowed_excess):
    run(stage, "sglang", variant, allowed_excess)
