"""The disk tier as an operator meets it: a mock engine whose files are damaged, and which is killed, at random.

The engine checks the bytes of every hit, and exits if one is wrong.
"""

import os
import random
import stat

import pytest
from harness import eventually, free_port, kvatlas

BLOCK = 16
SIZES = ["--cache-tokens", 10 * BLOCK, "--disk-cache-tokens", 60 * BLOCK, "--no-delay"]


def cached(engine, prompt):
    reply = engine.post("/v1/completions", {"prompt": prompt, "max_tokens": 1}, headers={"x-kvatlas-flush": "1"})
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def damage(dice, file):
    if not file.exists():
        return
    size, kind = file.stat().st_size, dice.choice(["delete", "truncate", "scribble", "shift"])
    if kind == "delete":
        file.unlink()
    elif kind == "truncate":
        os.truncate(file, dice.randint(0, size))
    else:
        # A shift leaves sound blocks or records in the wrong places.
        unit = 4096 if file.suffix == ".blocks" else 48
        noise = dice.randbytes(3 * unit) if kind == "scribble" else file.read_bytes()[unit:]
        with open(file, "r+b") as opened:
            opened.seek(dice.randint(0, size // unit) * unit)
            opened.write(noise)


@pytest.mark.parametrize("host_blocks", [0, 16])
def test_through_damage_and_kills_hits_are_right_and_the_router_follows(stage, tmp_path, host_blocks):
    dice, folder, nats = random.Random(host_blocks), tmp_path / "disk", stage.nats()
    router = stage.serve("--nats", nats.url)
    host = ["--host-cache-tokens", host_blocks * BLOCK] if host_blocks else []
    engine = stage.mock_engine("w", *SIZES, *host, "--disk-dir", folder, "--no-disk-filter", "--nats", nats.url)
    prompts = [[n % 2] * 2 * BLOCK + [10 + n] * (5 * BLOCK + 1) for n in range(8)]

    def predicted(prompt):
        found = router.post("/query", {"model_name": "m", "token_ids": prompt}).json.get("instances", {})
        return found.get("w", {}).get("disk", 0)

    misses = 0
    for _ in range(24):
        damage(dice, folder / dice.choice(["rank-0.blocks", "rank-0.index"]))
        if dice.random() < 0.6:
            engine.kill()
            engine.start()
        misses += sum(cached(engine, prompt) < 7 * BLOCK for prompt in dice.sample(prompts, 5))
    assert misses > len(prompts)

    # One more pass mends the disk, which then holds all 44 blocks through a kill.
    engine.kill()
    engine.start()
    for prompt in prompts:
        cached(engine, prompt)
    engine.kill()
    engine.start()
    eventually(lambda: {predicted(prompt) for prompt in prompts} == {7 * BLOCK})
    assert {cached(engine, prompt) for prompt in prompts} == {7 * BLOCK}
    assert engine.stop() == 0


def test_the_folder_is_private_and_a_second_engine_is_refused(stage, tmp_path):
    folder, prompt = tmp_path / "disk", [1] * (BLOCK + 1)
    flags = [*SIZES, "--disk-dir", folder, "--no-disk-filter"]
    engine = stage.mock_engine("w", *flags)
    cached(engine, prompt)
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    second = kvatlas("mock-engine", "--listen", f"127.0.0.1:{free_port()}", "--worker", "v", "--model", "other", *flags)
    assert second.returncode == 1 and "another engine is using it" in second.stderr
    engine.kill()
    engine.start()
    assert cached(engine, prompt) == BLOCK
