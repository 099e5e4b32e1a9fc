"""Runs the manual's Python examples in order, as one program, with only their addresses and sizes changed."""

import ast
import asyncio
import inspect
import re
import types

import numpy
from harness import ROOT, eventually


class Tensor:
    """What the examples need of PyTorch, which is too large to install for this."""

    def __init__(self, exporter):
        self.array = numpy.from_dlpack(exporter)

    def copy_(self, values):
        self.array[...] = values


def test_the_manuals_examples_do_what_they_say(stage):
    pages = [page for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")] if "```python" in page.read_text()]
    assert pages == [ROOT / "docs/python.md"]
    text = pages[0].read_text()
    for written, here in {
        "nats://broker:4222": stage.nats().url,
        "/nvme/kv": f"{stage.folder}/kv",
        "/run/engine/kv": f"{stage.folder}/leader",
        "blocks=4096": "blocks=16",
        "host_gb=64": "host_gb=0.02",
        "disk_gb=500": "disk_gb=0.02",
        "ranks=8": "ranks=1",
        '"bfloat16"': '"float16", device=None',
    }.items():
        assert written in text
        text = text.replace(written, here)
    names = {
        "tokens": list(range(64)),
        "more": list(range(64, 96)),
        "prompt": list(range(1000, 1040)),
        "kv_tensors": [numpy.zeros((2, 16, 16, 8), numpy.float16)],
        "rank": 0,
        "keys_and_values": 7,
        "torch": types.SimpleNamespace(from_dlpack=Tensor),
    }
    examples = iter(re.findall(r"```python\n(.*?)```", text, re.DOTALL))

    def run_next():
        code = compile(next(examples), "python.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, names)):
            asyncio.run(result)
        return types.SimpleNamespace(**names)

    hashing = run_next()
    assert len(hashing.own) == len(hashing.chained) == 4
    assert run_next().publisher.flush(60)
    index = run_next().index
    eventually(lambda: [match.device for match in index.match("llama", range(96))] == [64])
    assert run_next().cached == 0
    eventually(lambda: [match.device for match in index.match("llama", names["prompt"])] == [32])
    manager = names["manager"]
    assert run_next().cache.blocks == 16
    group = run_next()
    assert group.manager.stats(group.kvatlas.Tier.HOST).capacity > 0
    names["manager"] = manager
    blocks = run_next()
    assert [block.id for block in blocks.found] == [block.id for block in blocks.blocks] and len(blocks.found) == 4
    assert (numpy.from_dlpack(blocks.found[0][2]) == 7).all()
    assert next(examples, None) is None
