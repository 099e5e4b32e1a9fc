"""A connector's ranks on PyTorch tensors in vLLM's layouts, on the CPU and on a GPU. It needs no vLLM."""

from array import array

import pytest
from kvatlas import KvCache, Tier, TierOptions, Worker
from kvatlas._core import LayerLoad, Offloader

torch = pytest.importorskip("torch")
from kvatlas._offload import tensors  # noqa: E402

BLOCKS, BLOCK = 12, 16
SIZES = {"L": 3, "B": BLOCKS, "H": 2, "N": BLOCK, "C": 128}
LAYOUTS = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


class Rank:
    """One rank and its block manager. `cache` is [layers, blocks, heads, tokens, content], in the order given."""

    def __init__(self, folder, layout, device, tier, dtype=torch.bfloat16, split=1):
        sizes = SIZES | {"B": BLOCKS * split, "N": BLOCK // split}
        shape = [sizes[axis] for axis in layout]
        self.raw = torch.randint(256, (512 + torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8).to(device)
        typed = self.raw[256:-256].view(dtype).view(shape).permute([layout.index(axis) for axis in "LBHNC"])
        self.cache = typed.view(torch.uint8).unflatten(1, (BLOCKS, split))
        tiers = TierOptions(**{f"{tier}_blocks": 8}, disk_dir=str(folder), model="m")
        self.layers = {str(position): layer for position, layer in enumerate(typed)}
        memory, _ = tensors.borrow([self.layers], BLOCKS)
        before = self.raw.clone()
        tensors.prove_round_trip(memory, [self.layers], 60)
        assert torch.equal(self.raw, before)
        self.worker = Worker(memory, tiers)
        source = {
            "nats": "",
            "namespace": "n",
            "model": "m",
            "worker": "",
            "routing_group": "g",
            "dp_rank": 0,
            "url": "",
        }
        self.offloader = Offloader(self.worker, BLOCK, disk_filter=False, keep_events=False, **source)
        self.slot = self.offloader.open(0)
        self.slot.append(array("I", range(3 * BLOCK)), None, None, {})

    def store(self, blocks):
        self.slot.store(0, blocks)
        assert self.offloader.drain(60)

    def load(self, blocks):
        assert self.slot.match(0, 3).tokens == 3 * BLOCK
        self.slot.load(blocks)
        assert self.slot.wait() == 3


@devices
@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize(
    ("layout", "options"),
    [*((layout, {}) for layout in LAYOUTS), ("LBHNC", {"split": 2}), ("BLNHC", {"dtype": torch.float8_e4m3fn})],
)
def test_blocks_come_back_into_other_ids_and_nothing_else_changes(tmp_path, layout, options, tier, device):
    rank = Rank(tmp_path, layout, device, tier, **options)
    expected, margins = rank.cache.clone(), torch.cat([rank.raw[:256], rank.raw[-256:]])
    expected[:, [11, 0, 5]] = expected[:, [7, 2, 3]]
    rank.store([7, 2, 3])
    rank.load([11, 0, 5])
    assert torch.equal(rank.cache, expected)
    assert torch.equal(torch.cat([rank.raw[:256], rank.raw[-256:]]), margins)
    assert rank.offloader.stats(Tier[tier.upper()]).onboarded == 3


@needs_gpu
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_copies_wait_for_the_kernels_that_write_and_read_their_blocks(tmp_path, tier):
    rank = Rank(tmp_path, "LBNHC", "cuda", tier)
    old = rank.cache[:, 4:7].clone()
    read = torch.empty_like(old)
    # A kernel's first use may wait for the device, which would hide a missing fence.
    rank.cache[:, 0:3].fill_(0)
    read.copy_(rank.cache[:, 0:3])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        rank.worker.set_compute_stream(tensors.current_stream(rank.raw.device))
        torch.cuda._sleep(500_000_000)
        rank.cache[:, 0:3].fill_(77)
        rank.store([0, 1, 2])

        torch.cuda._sleep(500_000_000)
        read.copy_(rank.cache[:, 4:7])
        rank.load([4, 5, 6])
    torch.cuda.synchronize()
    assert torch.equal(read, old)
    assert bool((rank.cache[:, 4:7] == 77).all())


@devices
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_load_by_layer_brings_each_stages_layers(tmp_path, layout, device):
    rank = Rank(tmp_path, layout, device, "host")
    expected = rank.cache.clone()
    expected[:, [11, 0, 5]] = expected[:, [7, 2, 3]]
    rank.store([7, 2, 3])
    rank.slot.match(0, 3)
    loan = rank.slot.lend([11, 0, 5])
    load = LayerLoad(rank.worker, loan.blocks, [11, 0, 5], [2, 1])
    load.wait(0, 60)
    assert torch.equal(rank.cache[:2], expected[:2])
    load.wait(1, 60)
    assert torch.equal(rank.cache, expected)


def overlaid_groups(device, blocks_outermost):
    """Attention whose kernel splits each block in two, and shorter recurrent states, over the same padded pages."""
    raw = torch.randint(256, (3 * BLOCKS * 1024,), dtype=torch.uint8).to(device)
    pages = raw.view(BLOCKS, 3, 1024).transpose(0, 1) if blocks_outermost else raw.view(3, BLOCKS, 1024)
    split = 1 if blocks_outermost else 2
    attention = {f"a{i}": pages[i].view(torch.bfloat16).view(BLOCKS * split, 2, 16 // split, 16) for i in range(2)}
    return attention, {f"m{i}": pages[i, :, None, None, :900] for i in range(3)}


@devices
@pytest.mark.parametrize("blocks_outermost", [False, True])
def test_groups_that_share_their_memory_make_one_cache(device, blocks_outermost):
    groups = overlaid_groups(device, blocks_outermost)
    memory, _ = tensors.borrow(groups, BLOCKS)
    assert memory.block_bytes == 2 * 1024 + 900
    tensors.prove_round_trip(memory, groups, 60)


@devices
def test_a_round_trip_shows_up_a_cache_that_was_misunderstood(device):
    attention, states = overlaid_groups(device, blocks_outermost=False)
    without_the_third_page, _ = tensors.borrow([attention], BLOCKS)
    with pytest.raises(RuntimeError, match="did not come back as it was, in layer m2"):
        tensors.prove_round_trip(without_the_third_page, [attention, states], 60)

    keys_then_values = torch.zeros(2, BLOCKS, 16, 8, dtype=torch.int16, device=device)
    misread = KvCache.from_tensors([keys_then_values.view(BLOCKS, -1)], blocks=BLOCKS)
    with pytest.raises(RuntimeError, match="overwrote part of another"):
        tensors.prove_round_trip(misread, [{"a": keys_then_values.transpose(0, 1)}], 60)


def test_an_unknown_layout_is_refused():
    with pytest.raises(ValueError, match=r"unknown KV layout: a layer is \(2, 12, 16, 2, 8\)"):
        tensors.borrow([{"a": torch.zeros(2, 12, 16, 2, 8)}], 12)
