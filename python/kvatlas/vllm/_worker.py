"""The worker side: lends this rank's KV tensors to a Worker, which takes its orders from the leader.

It does not import vLLM, so it can be checked wherever there is PyTorch.
"""

from collections.abc import Iterable
from typing import Any

import torch

from kvatlas import KvCache, TierOptions, Worker


def borrow(tensors: Iterable[torch.Tensor], blocks: int) -> KvCache:
    """Each layer is a strided [blocks, heads, tokens, content] view. Layers that share their cache count once."""
    layers: dict[int, torch.Tensor] = {}
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4 or tensor.shape[0] % blocks:
            shape = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise ValueError(f"unknown KV layout: a layer is {shape}, not [{blocks} blocks, heads, tokens, content]")
        if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
            raise ValueError(f"the KV cache is on {tensor.device}, and only NVIDIA GPUs and the CPU are served")
        # Only the width matters, and DLPack does not know every 8-bit float.
        layers.setdefault(tensor.data_ptr(), tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor)
    return KvCache.from_tensors(layers.values(), blocks=blocks)


class WorkerSide:
    def __init__(
        self, tensors: list[Any], blocks: int, tiers: TierOptions, *, rank: int, ranks: int, leader: str, group: str
    ) -> None:
        self._worker = Worker(borrow(tensors, blocks), tiers, rank=rank, ranks=ranks, leader=leader, group=group)
        self._device = tensors[0].device
        self.follow_current_stream()

    def follow_current_stream(self) -> None:
        """Call it on the thread that runs the model."""
        if self._device.type == "cuda":
            self._worker.set_compute_stream(torch.cuda.current_stream(self._device).cuda_stream)
