"""The part of the connector that runs in each tensor-parallel rank.

It gives the rank's KV tensors to a kvatlas.Worker, which makes the copies that the scheduler side orders. This module
does not import vLLM, so it can be tested with PyTorch alone.
"""

from collections.abc import Iterable
from typing import Any

import torch

from kvatlas import KvCache, TierOptions, Worker


def borrow(tensors: Iterable[torch.Tensor], blocks: int) -> KvCache:
    """Wraps vLLM's KV tensors in a KvCache.

    Each tensor is one layer's strided view of shape [blocks, heads, tokens, content]. Layers that share their memory
    are included only once.
    """
    layers: dict[int, torch.Tensor] = {}
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4 or tensor.shape[0] % blocks:
            shape = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise ValueError(f"unknown KV layout: a layer is {shape}, not [{blocks} blocks, heads, tokens, content]")
        if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
            raise ValueError(f"the KV cache is on {tensor.device}, and only NVIDIA GPUs and the CPU are served")
        # DLPack does not know every 8-bit float type. Only the element's width matters, so view those as bytes.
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
        """Makes copies wait for the calling thread's CUDA stream. Call it on the thread that runs the model."""
        if self._device.type == "cuda":
            self._worker.set_compute_stream(torch.cuda.current_stream(self._device).cuda_stream)
