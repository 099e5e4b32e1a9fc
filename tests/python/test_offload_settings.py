"""A connector's settings, and how it tells weights and adapters apart."""

import pytest
from kvatlas._offload.adapters import AdapterKeys
from kvatlas._offload.identity import weight_files
from kvatlas._offload.placement import Placement
from kvatlas._offload.settings import Settings, read_settings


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


def test_data_parallel_ranks_have_addresses_of_their_own():
    assert Placement(Settings(leader_address="tcp://[::1]:7000"), "e", dp_rank=2).leader_address == "tcp://[::1]:7002"


def test_new_weights_in_the_same_folder_are_noticed(tmp_path):
    (tmp_path / "model.safetensors").write_text("old")
    before = weight_files(str(tmp_path))
    (tmp_path / "model.safetensors").write_text("newer")
    assert weight_files(str(tmp_path)) != before


def test_only_the_first_adapter_of_a_name_has_plain_hashes_even_after_a_restart(tmp_path):
    def key(keys, path):
        return keys.key("sql", path).result(60).extra_key

    record = tmp_path / "adapters.json"
    assert key(AdapterKeys(record, cache_is_empty=True), "org/one") is None
    restarted = AdapterKeys(record, cache_is_empty=False)
    assert (key(restarted, "org/two") is None, key(restarted, "org/one") is None) == (False, True)

    record.write_text("{damaged")
    unsure = AdapterKeys(record, cache_is_empty=False)
    assert len({None, key(unsure, "org/one"), key(unsure, "org/two")}) == 3
    unsure.forget()
    assert key(unsure, "org/two") is None
