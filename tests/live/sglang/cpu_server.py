"""`python -m sglang.launch_server` for a machine without a GPU. Only the copies between SGLang's own pools are
replaced.

They note a digest of each layer of each page in the folder KVATLAS_TEST_COPIES: in `saved` as it leaves the device, and
in `loaded` as it arrives there. The schedulers' processes import this module again, and so get the same replacements.
"""

import hashlib
import os
import runpy
from pathlib import Path

import torch
from sglang.srt.mem_cache.pool_host import common, mha


def note(name, rows, page_size):
    with Path(os.environ["KVATLAS_TEST_COPIES"], name).open("a") as file:
        for page in rows.split(page_size):
            print(hashlib.sha256(page.contiguous().view(torch.uint8).numpy()).hexdigest(), file=file)


def copy_to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // len(dst_ptrs)
    for number, source in enumerate(src_ptrs):
        rows = source[src_indices]
        dst_ptrs[number // layers][dst_indices // page_size, number % layers, dst_indices % page_size] = rows
        note("saved", rows, page_size)


def copy_to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        target[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]
        note("loaded", target[dst_indices], page_size)


mha.transfer_kv_all_layer_direct_lf_pf = copy_to_host
mha.transfer_kv_per_layer_direct_pf_lf = copy_to_device
common._cuda_host_register = lambda *arguments: None

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
