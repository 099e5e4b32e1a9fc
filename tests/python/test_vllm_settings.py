"""The parts of the vLLM connector that need no vLLM. `./run check connector` covers the rest."""

from types import SimpleNamespace

import pytest
from kvatlas.vllm._adapters import AdapterKeys
from kvatlas.vllm._identity import leader_address, weight_files
from kvatlas.vllm._settings import Settings, read_settings
from kvatlas.vllm._support import check_version


def test_a_setting_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("KVATLAS_HOST_CACHE_GB", "0.5")
    monkeypatch.setenv("KVATLAS_DISK_FILTER", "false")
    assert read_settings({}) == Settings(host_cache_gb=0.5, disk_filter=False)
    assert read_settings({"host_cache_gb": 8, "disk_filter": True, "worker": 7}) == Settings(8, worker="7")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "needs a tier"),
        ({"host_gb": 1}, "no setting 'host_gb'"),
        ({"host_cache_gb": "64GB"}, "host_cache_gb is '64GB'"),
        ({"host_cache_gb": -1}, "0 or more"),
        ({"host_cache_blocks": 1.5}, "whole number"),
        ({"host_cache_gb": 1, "direct_io": "maybe"}, "true or false"),
        ({"host_cache_gb": 1, "nats": None}, "must be text"),
        ({"disk_cache_gb": 1}, "disk_dir"),
    ],
)
def test_a_bad_setting_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        read_settings(config)


def test_another_vllm_release_is_refused():
    check_version("0.35.1rc1+cu130")
    for version in ("0.10.2", "0.36.0"):
        with pytest.raises(RuntimeError, match=f"supports vLLM 0.35, not {version}"):
            check_version(version)


def test_data_parallel_ranks_have_addresses_of_their_own():
    config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_index=2))
    assert leader_address(config, Settings(leader_address="tcp://[::1]:7000")) == "tcp://[::1]:7002"


def test_new_weights_in_the_same_folder_are_noticed(tmp_path):
    (tmp_path / "model.safetensors").write_text("old")
    before = weight_files(str(tmp_path))
    (tmp_path / "model.safetensors").write_text("newer")
    assert weight_files(str(tmp_path)) != before


def test_only_the_first_adapter_of_a_name_has_plain_hashes_even_after_a_restart(tmp_path):
    record = tmp_path / "adapters.json"
    first, second = (SimpleNamespace(lora_name="sql", lora_path=path) for path in ("org/one", "org/two"))
    assert AdapterKeys(record, cache_is_empty=True).key(first) is None
    restarted = AdapterKeys(record, cache_is_empty=False)
    assert (restarted.key(second) is None, restarted.key(first) is None) == (False, True)

    record.write_text("{damaged")
    unsure = AdapterKeys(record, cache_is_empty=False)
    assert len({None, unsure.key(first), unsure.key(second)}) == 3
    unsure.forget()
    assert unsure.key(second) is None
