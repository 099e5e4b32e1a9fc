"""Four small servers on one GPU, each with the connector on NATS, behind one router."""

import random

from harness import eventually
from servers import Server, answer_of, random_prompt, with_kvatlas

CHATS, TURNS = 22, 6


def test_the_router_beats_round_robin_and_predicts_hits_in_the_host_tier(stage):
    nats = stage.nats()
    router = stage.serve("--nats", nats.url)
    small = ("--enforce-eager", "--max-model-len", 2048, "--kv-cache-memory-bytes", 6 << 20)
    tiers = {"host_cache_gb": 0.2, "always_load": True, "nats": nats.url}
    servers = [
        Server(stage, "llama", lambda url, name=name: (*small, *with_kvatlas(**tiers, worker=name, url=url)))
        for name in "abcd"
    ]
    for server in servers:
        server.wait_until_ready()
    eventually(lambda: router.get("/workers").body.count(b'"exact"') == len(servers))

    def talk(send):
        """Returns the share of the prompts' tokens that were cached."""
        chats, cached, total = [[] for _ in range(CHATS)], 0, 0
        for turn in range(CHATS * TURNS):
            chat = chats[turn % CHATS]
            chat += random_prompt("llama", random.randrange(200, 330))
            cached += answer_of(send(turn, servers[0].body(chat, 1, logprobs=2))).cached
            total += len(chat)
        return cached / total

    predicted = []

    def routed(_, body):
        reply = router.post("/v1/completions", body)
        predicted.append(int(reply.headers["x-kvatlas-cached-tokens"]) == answer_of(reply).cached)
        return reply

    by_router = talk(routed)
    host_hits = sum(server.tier("hit_blocks_total", "host") for server in servers)
    in_turn = talk(lambda turn, body: servers[turn % len(servers)].post("/v1/completions", body))
    print(f"\nhit {by_router:.0%} against round robin's {in_turn:.0%}; {sum(predicted)} of {len(predicted)} predicted")
    assert by_router > in_turn + 0.1 and host_hits > 0
    assert sum(predicted) >= 0.95 * len(predicted)
