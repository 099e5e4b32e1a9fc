"""Turns an engine's PyTorch tensors into a KvCache, and proves that a block survives a trip to host memory and back.

Each tensor is one layer's strided view of shape [blocks, heads, tokens, content]. Where attention kernels split blocks,
the first axis is a multiple of the number of blocks.
"""

from array import array
from collections.abc import Mapping, Sequence

import torch

from kvatlas._core import Offloader, TierOptions
from kvatlas._manager import Worker
from kvatlas._memory import KvCache

Layers = Mapping[str, torch.Tensor]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def borrow(groups: Sequence[Layers], blocks: int) -> tuple[KvCache, dict[str, int]]:
    """Returns the cache, and with one group also each layer's position in it. An unknown layout is a ValueError."""
    tensors = {name: tensor for layers in groups for name, tensor in layers.items()}
    for tensor in tensors.values():
        if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4 or tensor.shape[0] % blocks:
            shape = tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise ValueError(f"unknown KV layout: a layer is {shape}, not [{blocks} blocks, heads, tokens, content]")
        if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
            raise ValueError(f"the KV cache is on {tensor.device}, and only NVIDIA GPUs and the CPU are served")
    if len(groups) > 1 and (pages := _shared_pages(list(tensors.values()), blocks)):
        return KvCache.from_tensors(pages, blocks=blocks), {}
    # Layers that share their memory are included once.
    distinct: dict[int, torch.Tensor] = {}
    for tensor in tensors.values():
        # DLPack does not know every 8-bit float type. Only the element's width matters, so view those as bytes.
        distinct.setdefault(tensor.data_ptr(), tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor)
    position = {address: index for index, address in enumerate(distinct)}
    layers = {name: position[tensor.data_ptr()] for name, tensor in tensors.items()} if len(groups) == 1 else {}
    return KvCache.from_tensors(distinct.values(), blocks=blocks), layers


def _shared_pages(tensors: list[torch.Tensor], blocks: int) -> list[torch.Tensor] | None:
    """Groups draw their blocks from one pool, and each lays its own shapes over the same bytes.

    This returns views of shape [blocks, bytes] that cover what any group keeps in a block, so that a block can be
    copied without knowing whose it is. It returns None if a layer's blocks interleave, which only equal layers allow.
    """
    extents = []
    for tensor in tensors:
        parts, width = tensor.shape[0] // blocks, tensor.element_size()
        stride = tensor.stride(0) * parts * width
        sizes = (parts, *tensor.shape[1:])
        length = (sum((size - 1) * step for size, step in zip(sizes, tensor.stride(), strict=True)) + 1) * width
        if length > stride:
            return None
        extents.append((tensor.data_ptr(), length, stride, tensor))
    merged: list[tuple[int, int, int, torch.Tensor]] = []
    for start, length, stride, tensor in sorted(extents, key=lambda extent: extent[:3]):
        if merged and start < merged[-1][0] + merged[-1][1]:
            earlier_start, earlier_length, earlier_stride, tensor = merged.pop()
            if stride != earlier_stride:
                raise ValueError("unknown KV layout: cache groups share memory, but their blocks differ in size")
            start, length = earlier_start, max(earlier_length, start + length - earlier_start)
        merged.append((start, length, stride, tensor))
    return [
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
            tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size(), (blocks, length), (stride, 1)
        )
        for _, length, stride, tensor in merged
    ]


def current_stream(device: torch.device) -> int | None:
    """The calling thread's CUDA stream, or None on the CPU."""
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else None


def prove_round_trip(cache: KvCache, groups: Sequence[Layers], timeout: float) -> None:
    """Raises RuntimeError unless a block of each group, as the engine's tensors show it, arrives whole in another block
    and changes nothing beside that. The engine must not be using the cache, and finds it as it was."""
    if cache.blocks < 2:
        return
    nowhere = {"nats": "", "namespace": "", "model": "", "worker": "", "routing_group": "", "url": ""}
    tiers = TierOptions(host_blocks=len(groups), disk_blocks=0, peer_listen="")
    with torch.inference_mode(), Worker(cache, tiers) as worker:
        if (stream := current_stream(next(iter(groups[0].values())).device)) is not None:
            worker.set_compute_stream(stream)
        with Offloader(worker, 1, disk_filter=False, keep_events=False, dp_rank=0, **nowhere) as offloader:  # type: ignore[arg-type]
            for number, layers in enumerate(groups):
                _round_trip(offloader, number, layers, cache.blocks, timeout)


def _round_trip(offloader: Offloader, token: int, layers: Layers, blocks: int, timeout: float) -> None:
    source, target = 0, blocks - 1
    watched = sorted({source, source + 1, target - 1, target})
    views = {
        name: layer.view(INTEGERS[layer.element_size()]).unflatten(0, (blocks, -1)) for name, layer in layers.items()
    }
    # Slices, since some of PyTorch's indexing kernels cannot address a cache of many gigabytes.
    before = [(view[block], view[block].clone()) for view in views.values() for block in watched]
    dice = torch.Generator(next(iter(views.values())).device).manual_seed(token)
    try:
        for page, _ in before:
            page.random_(0, 256, generator=dice)
        expected = {name: {block: view[block].clone() for block in watched} for name, view in views.items()}
        slot = offloader.open(0)
        slot.append(array("I", [token]), None, None, {})
        slot.store(0, [source])
        if not (offloader.drain(timeout) and slot.match(0, 1).tokens):
            raise RuntimeError("a block could not be copied from the KV cache to host memory")
        slot.load([target])
        if not (offloader.drain(timeout) and slot.wait()):
            raise RuntimeError("a block could not be copied from host memory to the KV cache")
        for name, pages in expected.items():
            for block, page in (pages | {target: pages[source]}).items():
                if not torch.equal(views[name][block], page):
                    fault = "did not come back as it was" if block == target else "overwrote part of another"
                    raise RuntimeError(f"a block that was copied to host memory and back {fault}, in layer {name}")
    finally:
        for page, content in before:
            page.copy_(content)
