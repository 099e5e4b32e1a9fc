"""Sends requests to Dynamo's mock workers, whose events `serve` reads from NATS."""

import json
import os
import socket
import subprocess
from pathlib import Path

import traffic
from fake_dynamo import SUBJECT, Dynamo
from fake_engine import Watched, predicted_hit

PYTHON = os.environ["KVATLAS_DYNAMO_PYTHON"]
REQUESTS, RECORDED, WORKERS = 300, 150, 2


def listen(port):
    """Yields, at each step, the workers' messages up to a pause. Nothing else tells when a worker has sent all."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f'CONNECT {{"verbose": false}}\r\nSUB {SUBJECT} 1\r\n'.encode())
        connection.settimeout(0.15)
        while True:
            data, messages = b"", []
            try:
                while chunk := connection.recv(65536):
                    data += chunk
            except TimeoutError:
                pass
            while data:
                line, data = data.split(b"\r\n", 1)
                if line == b"PING":
                    connection.sendall(b"PONG\r\n")
                if line.startswith(b"MSG"):
                    size = int(line.split()[-1])
                    messages, data = [*messages, data[:size]], data[size + 2 :]
            yield [message for message in messages if not message.startswith(b"{")]


def test_predictions_equal_cached_tokens(stage):
    dynamo = Dynamo(stage, block_size=16)
    messages = listen(dynamo.broker.port)
    next(messages)
    env = {"DYN_FILE_KV": str(stage.folder / "discovery"), "NATS_SERVER": dynamo.broker.url, "DYN_EVENT_PLANE": "nats"}
    flags = ["--model-name", "m", "--block-size", 16, "--num-gpu-blocks-override", 64, "--num-workers", WORKERS]
    flags += ["--speedup-ratio", 100, "--kv-bytes-per-token", 1, "--discovery-backend", "file", "--event-plane", "nats"]
    stage.start(PYTHON, "-m", "dynamo.mocker", *flags, env=env)
    command = [PYTHON, "-B", Path(__file__).with_name("drive_dynamo.py"), str(WORKERS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    records, hits = [], 0
    with subprocess.Popen(command, env=os.environ | env, text=True, bufsize=1, **pipes) as driver:
        found = json.loads(driver.stdout.readline())
        for number, request in enumerate(traffic.requests(REQUESTS)):
            request["worker"] = found["workers"][number // 3 % WORKERS]
            dynamo.settle()
            predicted = predicted_hit(Watched(dynamo.service, request["worker"]).score(request["token_ids"]), request)
            print(json.dumps(request), file=driver.stdin)
            request["cached_tokens"] = json.loads(driver.stdout.readline())["cached_tokens"]
            assert predicted == request["cached_tokens"], request
            hits += predicted > 0
            sent = next(messages)
            if number < RECORDED:
                records += [request, *(traffic.record_of("message", message) for message in sent)]
    statuses = [Watched(dynamo.service, worker).status() for worker in found["workers"]]
    assert hits > REQUESTS / 4 and all(each["state"] == "exact" and each["removed_blocks"] > 0 for each in statuses)
    traffic.save(f"dynamo-{found['version']}", records)
    evictions = sum(each["removed_blocks"] for each in statuses)
    traffic.report(f"dynamo-{found['version']}: {REQUESTS} of {REQUESTS} exact, {hits} hits, {evictions} evictions")
