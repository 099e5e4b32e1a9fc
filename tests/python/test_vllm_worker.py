"""The vLLM connector's worker side on PyTorch tensors in vLLM's layouts, on the CPU and on a GPU. It needs no vLLM."""

import time
from array import array

import pytest
from kvatlas import Leader, Tier, TierOptions
from kvatlas._core import Offloader

torch = pytest.importorskip("torch")
from kvatlas.vllm._worker import WorkerSide  # noqa: E402

BLOCKS, BLOCK = 12, 16
SIZES = {"L": 3, "B": BLOCKS, "H": 2, "N": BLOCK, "C": 128}
LAYOUTS = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class Rank:
    """One rank and its leader. `cache` is [layers, blocks, heads, tokens, content], laid out in the order given."""

    def __init__(self, folder, layout, device, tier, dtype=torch.bfloat16, split=1):
        sizes = SIZES | {"B": BLOCKS * split, "N": BLOCK // split}
        shape = [sizes[axis] for axis in layout]
        self.raw = torch.randint(256, (512 + torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8).to(device)
        typed = self.raw[256:-256].view(dtype).view(shape).permute([layout.index(axis) for axis in "LBHNC"])
        self.cache = typed.view(torch.uint8).unflatten(1, (BLOCKS, split))
        tiers = TierOptions(**{f"{tier}_blocks": 8}, disk_dir=str(folder), model="m")
        address = f"ipc://{folder}/leader"
        self.worker = WorkerSide(list(typed), BLOCKS, tiers, rank=0, ranks=1, leader=address, group="g")
        source = {
            "nats": "",
            "namespace": "n",
            "model": "m",
            "worker": "",
            "routing_group": "g",
            "dp_rank": 0,
            "url": "",
        }
        self.offloader = Offloader(
            Leader(address, ranks=1, group="g"), BLOCK, disk_filter=False, keep_events=False, **source
        )
        self.slot = self.offloader.open(0)
        self.slot.append(array("I", range(3 * BLOCK)), None, None, {})

    def store(self, blocks):
        self.slot.store(0, blocks)
        while self.offloader.events_pending:
            time.sleep(0.001)

    def load(self, blocks):
        assert self.slot.match(0, 3).tokens == 3 * BLOCK
        self.slot.load(blocks)
        assert self.slot.wait() == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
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
        rank.worker.follow_current_stream()
        torch.cuda._sleep(500_000_000)
        rank.cache[:, 0:3].fill_(77)
        rank.store([0, 1, 2])

        torch.cuda._sleep(500_000_000)
        read.copy_(rank.cache[:, 4:7])
        rank.load([4, 5, 6])
    torch.cuda.synchronize()
    assert torch.equal(read, old)
    assert bool((rank.cache[:, 4:7] == 77).all())


def test_an_unknown_layout_is_refused(tmp_path):
    address = f"ipc://{tmp_path}/leader"
    with pytest.raises(ValueError, match=r"unknown KV layout: a layer is \(2, 12, 16, 2, 8\)"):
        WorkerSide([torch.zeros(2, 12, 16, 2, 8)], 12, TierOptions(), rank=0, ranks=1, leader=address, group="")
