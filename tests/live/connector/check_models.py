"""A plain, a sliding-window and a Mamba model with random weights, each in a real vLLM server with both tiers.

One router follows the connector on NATS, and another follows vLLM's own ZMQ stream. The KV tensors are overwritten
before every load. `./run check connector` runs this on the CPU, and `./run check vllm-gpu` on a GPU.
"""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Stage, eventually, free_port, request
from models import SMALL_VALUES_PER_TOKEN
from servers import ON_GPU, Server, answer_of, random_prompt, with_kvatlas

POOL_TOKENS, HOST_TOKENS, LONGEST = 3584, 10240, 1024
TOKEN_BYTES = SMALL_VALUES_PER_TOKEN * (2 if ON_GPU else 4)
# In another batch, or computed again after a preemption, a token's logprob differs by rounding.
ROUNDING = 0.25 if ON_GPU else 0.002


class Worker(Server):
    def __init__(self, stage, model):
        nats, events = stage.nats(), f"tcp://127.0.0.1:{free_port()}"
        self.blocks_file = stage.folder / "disk/dp-0/rank-0.blocks"
        tiers = {
            "host_cache_gb": HOST_TOKENS * TOKEN_BYTES / 1e9,
            "disk_cache_gb": 20 * HOST_TOKENS * TOKEN_BYTES / 1e9,
        }
        tiers |= {"disk_dir": str(stage.folder / "disk"), "disk_filter": False, "always_load": True}
        stream = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": events.replace("127.0.0.1", "*")}
        super().__init__(
            stage,
            model,
            lambda url: (
                *with_kvatlas(**tiers, nats=nats.url, worker="w", url=url),
                *("--kv-events-config", json.dumps(stream), "--kv-cache-memory-bytes", POOL_TOKENS * TOKEN_BYTES),
                *("--max-model-len", LONGEST, "--max-num-seqs", 16, "--max-num-batched-tokens", 256),
                *(("-cc", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}') if ON_GPU else ()),
            ),
            # This makes a token's logprob the same in any batch, but not for Mamba.
            env={"VLLM_BATCH_INVARIANT": str(int(ON_GPU and model != "mamba"))},
        )
        self.routers = [
            stage.serve("--nats", nats.url),
            stage.serve("--model", model, "--workers", f"w={self.url}+{events}"),
        ]

    def wait_until_ready(self):
        super().wait_until_ready()

        def both_routers_hear():
            prompt = random_prompt(self.model, 400)
            self.complete(prompt, 1)
            with contextlib.suppress(AssertionError):
                return eventually(lambda: all(gpu for gpu, _, _ in self.seen(prompt)), timeout=5)

        eventually(both_routers_hear, timeout=300)  # ZMQ drops what is sent before a subscriber has joined.
        return self

    def seen(self, prompt):
        """For each router, the tokens that it expects from the GPU, from it and the host, and from all three tiers."""
        replies = [
            router.post("/query", {"model_name": self.model, "token_ids": prompt[:-1]}) for router in self.routers
        ]
        found = [reply.json.get("instances", {}).get("w", {}) for reply in replies]
        return [tuple(each.get(tier, 0) for tier in ("gpu", "cpu", "disk")) for each in found]

    def until_seen(self, prompt, *tiers):
        with contextlib.suppress(AssertionError):
            eventually(lambda: self.seen(prompt) == [tiers, tiers], timeout=60)
        assert self.seen(prompt) == [tiers, tiers]

    def through(self, router, prompt):
        """The answer, whose hit the router must have predicted."""
        reply = self.routers[router].post("/v1/completions", self.body(prompt, 8, logprobs=2), timeout=900)
        assert int(reply.headers["x-kvatlas-cached-tokens"]) == answer_of(reply).cached
        return answer_of(reply)

    def flood_host(self):
        for _ in range(HOST_TOKENS // (LONGEST - 24) + 2):
            self.complete(random_prompt(self.model, LONGEST - 24), 1)


@pytest.fixture(scope="module", params=["llama", "window", "mamba"])
def worker(request, tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp(request.param))
    try:
        yield Worker(stage, request.param).wait_until_ready()
    finally:
        stage.close()


def assert_same_but_for_rounding(answer, reference):
    """They may part only where the two best tokens were level."""
    for position, (token, logprob) in enumerate(zip(answer.tokens, answer.logprobs, strict=True)):
        assert abs(logprob - reference.logprobs[position]) <= ROUNDING, position
        if token != reference.tokens[position]:
            assert reference.margins[position] <= ROUNDING, position
            return


def test_overwritten_kv_changes_the_answer(worker):
    """Otherwise the other tests could not fail. A single wrong answer may look like rounding by chance."""

    def answer_from_overwritten_kv():
        worker.empty_gpu(and_tiers=True)
        prompt = random_prompt(worker.model, 700)
        worker.complete(prompt)
        good = worker.complete(prompt)
        worker.overwrite_kv()
        return worker.complete(prompt), good

    pairs = [answer_from_overwritten_kv() for _ in range(8)]
    worker.empty_gpu(and_tiers=True)
    assert all(bad != good for bad, good in pairs)
    with pytest.raises(AssertionError):
        for bad, good in pairs:
            assert_same_but_for_rounding(bad, good)


def test_host_and_disk_hits_equal_a_gpu_hit_bit_for_bit_and_are_predicted(worker):
    prompts = [random_prompt(worker.model, length) for length in (333, 641, 900)]
    answers = []
    for prompt in prompts:
        assert worker.complete(prompt).cached == 0
        answers.append(worker.complete(prompt))
        assert len(prompt) / 2 < answers[-1].cached < len(prompt)
        worker.until_seen(prompt, *[answers[-1].cached] * 3)

    for tier in ("host", "disk"):
        if tier == "disk":
            worker.flood_host()
        for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            worker.empty_gpu()
            worker.until_seen(prompt, 0, answer.cached if tier == "host" else 0, answer.cached)
            hits = worker.tier("hit_blocks_total", tier)
            assert worker.through(number % 2, prompt) == answer
            eventually(lambda: worker.tier("hit_blocks_total", tier) > hits)  # noqa: B023
            worker.until_seen(prompt, *[answer.cached] * 3)

    worker.empty_gpu(and_tiers=True)
    worker.until_seen(prompts[0], 0, 0, 0)
    assert worker.complete(prompts[0]).cached == 0


def test_the_next_turn_of_a_chat_resumes_as_far_along_as_on_the_gpu(worker):
    first = random_prompt(worker.model, 300)
    second = first + [int(token.strip()[1:]) for token in worker.complete(first, 200).tokens]
    second += random_prompt(worker.model, 20)
    eventually(lambda: all(0 < gpu == cpu for gpu, cpu, _ in worker.seen(second)), timeout=60)
    worker.empty_gpu()
    from_host = worker.complete(second)

    worker.empty_gpu(and_tiers=True)
    worker.complete(first, 200)
    assert worker.complete(second) == from_host


def test_preemptions_aborts_and_damaged_blocks_change_no_answer(worker):
    dice, length = random.Random(1), 200
    prompts = [random_prompt(worker.model, size, dice) for size in (210, 260, 290, 330)]
    for prompt in prompts:
        worker.complete(prompt, 1)
    references = [worker.complete(prompt, length) for prompt in prompts]

    def abort(prompt):
        with contextlib.suppress(TimeoutError):
            request("POST", f"{worker.url}/v1/completions", worker.body(prompt, 600), timeout=dice.uniform(0.005, 0.3))

    for source in ("host", "disk", "damaged disk"):
        if source != "host":
            worker.flood_host()
        worker.empty_gpu()
        if source == "damaged disk":
            with open(worker.blocks_file, "r+b") as file:
                for offset in range(0, worker.blocks_file.stat().st_size, 3 * 128 * TOKEN_BYTES + 4096):
                    file.seek(offset)
                    file.write(b"damage")
        names = [("hit_blocks_total", "host"), ("hit_blocks_total", "disk"), ("failed_blocks_total", "disk")]
        counter = names[("host", "disk", "damaged disk").index(source)]
        before, preemptions = worker.tier(*counter), worker.metric("vllm:num_preemptions_total")
        copies = 8 if ON_GPU else 4
        with ThreadPoolExecutor(40) as pool:
            aborts = [pool.submit(abort, prompt) for prompt in prompts]
            answers = list(pool.map(lambda prompt: worker.complete(prompt, length), prompts * copies))
            for aborted in aborts:
                aborted.result()
        for answer, reference in zip(answers, references * copies, strict=True):
            assert_same_but_for_rounding(answer, reference)
        assert worker.tier(*counter) > before
        preempted = worker.metric("vllm:num_preemptions_total") - preemptions
        same = sum(answer.tokens == each.tokens for answer, each in zip(answers, references * copies, strict=True))
        print(f"\n{worker.model}, {source}: {same} of {len(answers)} with the same tokens, {preempted:.0f} preemptions")
        assert preempted > 0
