"""A prefix that one real vLLM server has computed is fetched by another, while that one is busy."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import eventually
from peer_pair import PeerPair
from servers import random_prompt


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_first_order_hits_and_a_dead_source_costs_a_recompute(stage, ranks):
    flags = ("--max-model-len", 2048, "--kv-cache-memory-bytes", 32 << 20, "--tensor-parallel-size", ranks)
    flags += ("--distributed-executor-backend", "mp") if ranks > 1 else ()
    pair = PeerPair(stage, "llama", flags, host_cache_gb=0.1, always_load=True)
    prompt, other = random_prompt("llama", 1500), random_prompt("llama", 1500)
    expected, expected_other = pair.compute_on_source(prompt), pair.compute_on_source(other)
    pair.worker.overwrite_kv()

    with ThreadPoolExecutor() as pool:
        busy = pool.submit(pair.worker.complete, random_prompt("llama", 20), 100)
        eventually(lambda: pair.worker.metric("vllm:num_requests_running"))
        answer, predicted = pair.ask(prompt)
        busy.result()
    assert answer.tokens == expected.tokens and answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert answer.cached == predicted == expected.cached > 1400
    eventually(lambda: pair.worker.metric("kvatlas_peer_fetches_total", 'outcome="complete"') == 1)

    pair.source.signal_engine(signal.SIGKILL)
    answer, _ = pair.ask(other)
    assert (answer.tokens, answer.cached) == (expected_other.tokens, 0)
