"""Plays a recording of a hybrid model's events and hits, and compares the router's predictions with the hits."""

import base64

from fake_engine import Watched, removed, soon, start_relay
from service_api import select


def follow(stage, engine, route):
    """The engine as a router sees it, directly or through a relay."""
    if route == "relay":
        broker = stage.nats()
        worker = Watched(stage.serve("--nats", broker.url))
        worker.relay = start_relay(stage, broker, engine)
    else:
        worker = Watched(stage.serve()).register(engine)
    engine.await_subscriber()
    return worker


def settle(worker, engine):
    """Waits until the router has every batch that was sent, which a last block of its own shows."""
    tokens, name = [engine.sequence + 1000] * worker.block_size, engine.sequence
    marker = {"type": "BlockStored", "block_hashes": [name], "token_ids": tokens, "block_size": worker.block_size}
    engine.send(marker)
    soon(lambda: worker.score(tokens))
    engine.send(removed(name))


def predictions(worker, engine, records):
    """For each request: the engine's hit on the GPU and in all, and then the same as the router predicts them."""
    results = []
    for record in records:
        if record["kind"] == "start":
            worker.block_size = record["block_size"]
        elif record["kind"] == "frames":
            engine.send_payload(base64.b64decode(record["payload_b64"]))
        else:
            settle(worker, engine)
            tokens, salt = record["token_ids"], record["cache_salt"]
            on_gpu = worker.score(tokens[:-1], cache_salt=salt) if len(tokens) > 1 else 0
            in_all = select(worker.service, tokens, cache_salt=salt)["cached_tokens"]
            # From host memory, vLLM's connector can load all of a prompt's last block but its last token.
            loaded_in_part = (
                record["cached_tokens"] % worker.block_size if record["cached_tokens"] > record["gpu_tokens"] else 0
            )
            results.append(((record["gpu_tokens"], record["cached_tokens"] - loaded_in_part), (on_gpu, in_all)))
    soon(lambda: worker.status()["state"] == "exact")
    return results
