"""What every engine's connector shares. Nothing here imports an engine, and only `tensors` imports PyTorch.

A connector has two halves. Beside the engine's scheduler, `Tiers` starts the block manager and `Scheduler` decides what
to load and store. In each tensor-parallel rank, a `Rank` lends its KV memory to the copies. The connector's own job is
to describe the engine's cache groups and requests, and to carry a `Step` and a `Launched` between the halves.
"""
