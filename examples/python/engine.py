"""A toy engine that uses the block manager with a host tier, and an index that shows what a router would see.

The cache has room for only one prompt, so the second prompt evicts the first, which is later loaded from host memory.
The example needs no GPU, broker or other package.
"""

import kvatlas

BLOCK_SIZE = 16


def serve(manager: kvatlas.BlockManager, prompt: range) -> kvatlas.CacheHit:
    with manager.open(prompt) as slot:
        slot.match()
        hit = slot.wait()
        if not slot.allocate(len(prompt)):
            raise RuntimeError("the cache is full")
        # A real engine now computes the tokens from hit.tokens on, into torch.from_dlpack(cache)[slot.block_ids].
        slot.commit(len(prompt))
    manager.drain()
    return hit


def main() -> None:
    index = kvatlas.Index()
    events = index.add_source("toy", "worker-1", block_size=BLOCK_SIZE)  # across machines: kvatlas.Publisher(...)
    cache = kvatlas.KvCache(blocks=6, layers=2, block_size=BLOCK_SIZE, inner=128)
    tiers = kvatlas.Worker(cache, kvatlas.TierOptions(host_blocks=64))

    first, second = range(81), range(1000, 1081)
    with kvatlas.BlockManager(tiers, block_size=BLOCK_SIZE, events=events) as manager:
        serve(manager, first)
        print("after the first prompt: ", index.match("toy", first))
        serve(manager, second)
        print("after another evicts it:", index.match("toy", first))
        hit = serve(manager, first)
        print(f"sent again, {hit.tokens} tokens are cached, and {hit.host_blocks} blocks come from host memory")


if __name__ == "__main__":
    main()
