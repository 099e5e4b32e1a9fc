"""Two servers of the 8B shape on one GPU: 32,000 tokens that one has computed are fetched by the other."""

import statistics
import time

from peer_pair import PeerPair
from servers import random_prompt

LENGTH, ROUNDS = 32000, 5


def milliseconds(action):
    started = time.perf_counter()
    result = action()
    return 1000 * (time.perf_counter() - started), result


def test_a_fetched_prefix_gives_the_same_bits_as_the_sources_own(stage):
    flags = ("--max-model-len", 32768, "--kv-cache-memory-bytes", 5 * 10**9)
    flags += ("-cc", '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}')
    pair = PeerPair(stage, "8b", flags, host_cache_gb=14)
    recomputed, fetched = [], []
    for _ in range(ROUNDS):
        recomputed.append(milliseconds(lambda: pair.ask(random_prompt("8b", LENGTH), 1))[0])
        prompt = random_prompt("8b", LENGTH + 1)
        expected = pair.compute_on_source(prompt)
        pair.worker.empty_gpu()
        took, (first, predicted) = milliseconds(lambda prompt=prompt: pair.ask(prompt, 1))
        fetched.append(took)
        print(f"{took:.0f} ms, {first.cached} tokens; {pair.router.get('/requests').json[0].get('fetch')}")
        assert first.cached == predicted == expected.cached == LENGTH
        assert first.logprobs == expected.logprobs[:1] and pair.ask(prompt)[0] == expected
    print(f"TTFT: fetched {statistics.median(fetched):.0f} ms, recomputed {statistics.median(recomputed):.0f} ms")
