"""The parts of the vLLM connector that import no vLLM. `./run check connector` covers the rest."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import SimpleNamespace as Fields

import pytest
from kvatlas._offload.groups import CacheGroup, CacheGroups
from kvatlas._offload.identity import digest
from kvatlas._offload.settings import Settings
from kvatlas.vllm._contract import check_contract, check_overrides
from kvatlas.vllm._identity import kv_format, weights_revision
from kvatlas.vllm._support import check_engine


@dataclass
class Pool:
    size: int

    def take(self, count, urgent=False):
        pass


class Request:
    def __init__(self):
        self.tokens = []


def test_a_later_release_is_judged_by_what_it_has_and_an_earlier_one_by_its_number():
    contract = {f"{__name__}:Pool": "size take(count)", f"{__name__}:Request": "tokens", __name__: "Pool"}
    for version in ("0.35.1rc1+cu130", "0.36.0", "1.2.0"):
        check_contract(version, contract)
    with pytest.raises(RuntimeError, match=r"needs vLLM 0\.35 or later, not 0\.10\.2"):
        check_contract("0.10.2", contract)


@pytest.mark.parametrize(
    ("owner", "members", "reason"),
    [
        (f"{__name__}:Request", "tokens salt", "Request has no salt"),
        (f"{__name__}:Pool", "take(blocks)", r"Pool.take takes \(count, urgent\), not \(blocks\)"),
        (f"{__name__}:Gone", "x", "Gone cannot be imported"),
        ("no_such_module", "x", "no_such_module cannot be imported"),
    ],
)
def test_a_release_that_lacks_something_is_refused_with_the_reason(owner, members, reason):
    with pytest.raises(RuntimeError, match=f"does not fit vLLM 0.40.0: .*{reason}"):
        check_contract("0.40.0", {owner: members})


def test_a_hook_that_is_renamed_changed_or_newly_required_is_refused():
    class Base(ABC):
        @abstractmethod
        def new(self): ...

        def changed(self, request, blocks):
            return request, blocks

        def same(self, step, **options):
            return step

    class Connector(Base):
        def changed(self, request): ...
        def renamed(self): ...
        def same(self, step): ...

    reasons = r"requires a method new; changed takes \(request, blocks\), not \(request\); .* no longer have renamed\."
    with pytest.raises(RuntimeError, match=reasons):
        check_overrides(Connector, "0.40.0")


def group(manager, block_size=16, **more):
    usual = {"prefix_cacheable": True, "host_resident": False, "layer_names": [], "kv_cache_specs": {}}
    return Fields(manager_cls=type(manager, (), {}), block_size=block_size, **usual | more)


def engine(*groups, step=None, role="kv_both", caching=True, **parallel):
    usual = {"world_size": 2, "tensor_parallel_size": 2, "decode_context_parallel_size": 1, "nnodes_within_dp": 1}
    model = {"runner_type": "generate", "dtype": "bf16", "quantization": None, "model": "org/m", "revision": "v1"}
    config = Fields(
        model_config=Fields(**model, hf_config=Fields(to_json_string=lambda: "{}")),
        cache_config=Fields(enable_prefix_caching=caching, cache_dtype="auto"),
        kv_transfer_config=Fields(kv_role=role),
        parallel_config=Fields(distributed_executor_backend="mp", **usual | parallel),
        compilation_config=Fields(static_forward_context={}),
        load_config=Fields(load_format="auto"),
        speculative_config=None,
    )
    cached = [index for index, each in enumerate(groups) if each.prefix_cacheable]
    cache = Fields(kv_cache_groups=groups, prefix_cacheable_group_ids=cached, cache_hit_alignment_tokens=step)
    cache.kv_cache_layout = "LBNHC"
    return config, cache


FULL = group("FullAttentionManager")


def test_a_hybrid_models_groups_are_read():
    window, ring = group("SlidingWindowManager", sliding_window_reach=127), group("Ring", prefix_cacheable=False)
    groups = check_engine(*engine(window, ring, FULL, group("MambaManager", 48)), Settings())
    assert (groups.chain, groups.unit) == (CacheGroup(2, "full", 16), 48)
    assert groups.others == [CacheGroup(0, "window", 16, 128), CacheGroup(3, "state", 48)]


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        (engine(group("MambaManager")), "none of its layers has full attention"),
        (engine(FULL, group("DFlashSlidingWindowManager")), "group 1 is kept by DFlashSlidingWindowManager"),
        (engine(group("FullAttentionManager", host_resident=True)), "kept in host memory"),
        (engine(FULL, group("MambaManager", 48), step=16), "steps of 16 tokens, not in whole blocks of 48"),
        (engine(FULL, caching=False), "prefix caching is off"),
        (engine(FULL, role="kv_producer"), "must be kv_both"),
        (engine(FULL, world_size=4), "pipeline"),
        (engine(FULL, nnodes_within_dp=2), "set leader_address"),
    ],
)
def test_what_it_cannot_serve_is_refused_with_the_reason(parts, reason):
    with pytest.raises(ValueError, match=f"cannot serve this engine: .*{reason}"):
        check_engine(*parts, Settings())


def test_the_texts_that_identify_a_disk_tier_are_those_of_the_first_release():
    config, cache = engine(FULL)
    groups = CacheGroups([CacheGroup(0, "full", 16)])
    assert kv_format(config, cache, groups, "0.35.0") == "('0.35.0', ('bf16', None, 'auto'), 'LBNHC', 16, [])"
    assert weights_revision(config, Settings()) == "(('v1', None, []), '{}', False, None)"
    assert digest("org/one", []) == 8262755191062199244
