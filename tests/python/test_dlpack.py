"""The PyTorch tests run where it is installed, as under `./run check gpu`."""

import ctypes
import gc

import kvatlas
import numpy as np
import pytest
from kvatlas import Tier


def make(device=None, **shape):
    cache = kvatlas.KvCache(**{"blocks": 4, "layers": 3, "block_size": 4, "inner": 8, "device": device} | shape)
    worker = kvatlas.Worker(cache, kvatlas.TierOptions(host_blocks=4))
    return cache, worker, kvatlas.BlockManager(worker, block_size=4)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    assert kvatlas.why_no_gpu() == ""
    return torch.cuda


@pytest.mark.parametrize("tier", [Tier.DEVICE, Tier.HOST])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_numpy_writes_and_reads_blocks_and_layers_in_place(tier, dtype):
    cache, _, manager = make(dtype=dtype)
    block, neighbour = manager.allocate(tier, 2)
    whole, layer = np.from_dlpack(block), np.from_dlpack(block[1])
    assert (whole.shape, layer.shape, layer.dtype) == ((3, 2, 4, 8), (2, 4, 8), dtype)
    layer[...] = 7
    assert whole.sum(axis=(1, 2, 3), dtype=int).tolist() == [0, 7 * 64, 0]
    assert not np.from_dlpack(neighbour).any()
    assert np.shares_memory(np.from_dlpack(cache)[block.id], whole) == (tier == Tier.DEVICE)


def test_a_tensor_keeps_its_block_out_of_the_pool_and_outlives_the_manager():
    cache, worker, manager = make()
    tensor = np.from_dlpack(manager.allocate(Tier.HOST, 1)[0][2])
    tensor[...] = 5
    assert manager.stats(Tier.HOST).available == 3
    dropped = np.from_dlpack(manager.allocate(Tier.HOST, 1)[0])
    del dropped
    assert manager.stats(Tier.HOST).available == 3

    manager.close()
    worker.close()
    del cache, worker, manager
    gc.collect()
    tensor += 1
    assert (tensor == 6).all()


def test_capsules_are_versioned_or_legacy_as_the_consumer_asks():
    block = make()[2].allocate(Tier.HOST, 1)[0]
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    assert name(block.__dlpack__()) == name(block[0].__dlpack__(max_version=(0, 8))) == b"dltensor"
    assert name(block.__dlpack__(max_version=(1, 0))) == b"dltensor_versioned"
    assert block.__dlpack_device__() == (1, 0)
    for request in ({"stream": 5}, {"copy": True}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            block.__dlpack__(**request)


def test_a_registered_block_is_read_only():
    manager = make()[2]
    blocks = manager.allocate(Tier.DEVICE, 1)
    manager.register(blocks, [1])
    assert not np.from_dlpack(blocks[0][0]).flags.writeable


def test_lent_tensors_give_host_blocks_their_dtype_and_are_not_exported_again():
    cache = kvatlas.KvCache.from_tensors([np.zeros((4, 2, 5), np.float32) for _ in range(3)], blocks=4)
    manager = kvatlas.BlockManager(kvatlas.Worker(cache, kvatlas.TierOptions(host_blocks=1)), block_size=4)
    host = np.from_dlpack(manager.allocate(Tier.HOST, 1)[0])
    assert (host.shape, host.dtype) == ((3, 10), np.float32)
    with pytest.raises(BufferError, match="use the tensors that were lent"):
        np.from_dlpack(manager.allocate(Tier.DEVICE, 1)[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "uint8"])
@pytest.mark.parametrize("device", [None, 0])
def test_pytorch_writes_a_device_block_in_place_and_reads_its_offloaded_copy(torch, request, device, dtype):
    if device is not None:
        request.getfixturevalue("cuda")
    cache, _, manager = make(device, dtype=dtype)
    blocks = manager.allocate(Tier.DEVICE, 1)
    tensor = torch.from_dlpack(blocks[0])
    assert (tensor.dtype, tensor.device.type) == (getattr(torch, dtype), "cpu" if device is None else "cuda")
    assert torch.from_dlpack(blocks[0][2]).data_ptr() == torch.from_dlpack(cache)[blocks[0].id, 2].data_ptr()
    assert torch.utils.dlpack.from_dlpack(blocks[0].__dlpack__()).data_ptr() == tensor.data_ptr()

    values = torch.randint(1, 100, tensor.shape).float().to(tensor.dtype)
    tensor.copy_(values)
    manager.register(blocks, [1])
    assert manager.drain()
    assert torch.equal(torch.from_dlpack(manager.match([1], Tier.HOST)[0]).float(), values.float())


def test_pytorch_tokens_are_hashed(torch):
    for dtype in (torch.int32, torch.int64):
        assert kvatlas.local_hashes(torch.arange(8, dtype=dtype), 4) == kvatlas.local_hashes(range(8), 4)


def test_an_export_and_an_offload_wait_for_the_compute_stream(torch, cuda):
    _, worker, manager = make(0)
    compute, consumer = cuda.Stream(), cuda.Stream()
    worker.set_compute_stream(compute.cuda_stream)
    for value in (1, 2):  # the first round loads kernels and allocates, which could hide a race
        blocks = manager.allocate(Tier.DEVICE, 1)
        with cuda.stream(compute):
            cuda._sleep(200_000_000)
            torch.from_dlpack(blocks[0]).fill_(value)
        with cuda.stream(consumer):
            seen = torch.from_dlpack(blocks[0]).clone()
        manager.register(blocks, [value])
        assert manager.drain()
        assert (np.from_dlpack(manager.match([value], Tier.HOST)[0]) == value).all()
        cuda.synchronize()
        assert (seen == value).all()
    with pytest.raises(BufferError, match="stream 0"):
        blocks[0].__dlpack__(stream=0)


def test_lent_cuda_tensors_are_reloaded_while_a_graph_is_captured(torch, cuda):
    memory = torch.zeros(4, 2, 3, 4, 64, dtype=torch.bfloat16, device="cuda")  # blocks, heads, layers, tokens, channels
    worker = kvatlas.Worker(
        kvatlas.KvCache.from_tensors(memory.unbind(2), blocks=4), kvatlas.TierOptions(host_blocks=8)
    )
    manager = kvatlas.BlockManager(worker, block_size=4)
    values = torch.randn_like(memory[:3])
    with manager.open(range(13)) as slot:
        assert slot.allocate(13)
        memory[slot.block_ids[:3]] = values
        slot.commit(13)
    assert manager.drain()
    manager.allocate(Tier.DEVICE, 4)
    memory.zero_()

    compute, counter, graph = cuda.Stream(), torch.zeros(1, device="cuda"), cuda.CUDAGraph()
    worker.set_compute_stream(compute.cuda_stream)
    slot = manager.open(range(13))
    with cuda.graph(graph):
        counter += 1
        slot.match()
        assert slot.wait().host_blocks == 3
    graph.replay()
    assert counter.item() == 1
    assert torch.equal(memory[slot.block_ids], values)
