import json

from harness import kvatlas


def test_every_shape_is_measured_and_verified_and_no_file_is_left(tmp_path):
    result = kvatlas("bench", "transfer", "--quick", "--json", "--disk-dir", tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    rows = report["scattered"]
    assert {(row["direction"], row["piece_bytes"], row["blocks"]) for row in rows} == {
        (direction, piece, blocks)
        for direction in ("to_device", "to_host")
        for piece in (4096, 32768)
        for blocks in (16, 256)
    }
    assert all(row["methods"]["kvatlas"]["share"] > 0 and "copy_each" in row["methods"] for row in rows)
    assert report["verified_bytes"] >= sum(row["blocks"] * row["block_bytes"] * len(row["methods"]) for row in rows)
    assert report["disk"]["share"] > 0
    assert not list(tmp_path.iterdir())


def test_without_a_gpu_the_report_says_why(tmp_path):
    result = kvatlas("bench", "transfer", "--quick", "--disk-dir", tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout.startswith("ordinary memory in place of a GPU (")
    assert "to the device, with checksums" in result.stdout


def test_a_missing_folder_is_named(tmp_path):
    result = kvatlas("bench", "transfer", "--quick", "--disk-dir", tmp_path / "absent")
    assert result.returncode == 1
    assert "absent (--disk-dir): No such file or directory" in result.stderr
