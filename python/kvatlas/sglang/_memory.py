"""Lends SGLang's host pool to the block manager, in whatever layout SGLang says that it has."""

import ctypes
from typing import Any

import numpy
import torch

from kvatlas._memory import KvCache


def borrow(pool: Any) -> KvCache:
    """The caller must keep the pool alive. Raises ValueError unless each piece of a page repeats at an even step."""
    size = pool.page_size
    pages = pool.size // size

    def pieces(page: int) -> tuple[list[int], list[int]]:
        addresses, lengths = pool.get_page_buffer_meta(torch.arange(page * size, (page + 1) * size))
        return list(addresses), list(lengths)

    (starts, lengths), (seconds, _), last = pieces(0), pieces(1), pieces(pages - 1)
    steps = [second - start for start, second in zip(starts, seconds, strict=True)]
    ends = [start + (pages - 1) * step for start, step in zip(starts, steps, strict=True)]
    if not starts or last != (ends, lengths) or any(step < length for step, length in zip(steps, lengths, strict=True)):
        raise ValueError(f"kvatlas cannot use a host pool of the layout {pool.layout}")
    views = []
    for start, step, length, end in zip(starts, steps, lengths, ends, strict=True):
        memory = (ctypes.c_uint8 * (end + length - start)).from_address(start)
        views.append(numpy.ndarray((pages, length), numpy.uint8, memoryview(memory), strides=(step, 1)))
    return KvCache.from_tensors(views, blocks=pages)
