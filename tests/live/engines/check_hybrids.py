"""Has vLLM serve chats as several kinds of hybrid model, and plays its events to a router and to a relay."""

import base64
import json
import os
import subprocess
from pathlib import Path

import msgpack
import pytest
import traffic
from fake_engine import FakeEngine
from hybrids import follow, predictions

REQUESTS, RECORDED = 400, 70
EXACT = ["window", "window-dense", "window-larger-blocks", "mamba", "mamba-dense", "window-and-mamba"]
EXACT += ["window-offloaded", "mamba-offloaded"]
# These have the limits that the manual names.
INEXACT = ["window-smaller-blocks", "mamba-partial-blocks", "window-offloaded-in-chunks"]
IN_THE_TESTS = ["window", "mamba", "window-offloaded", "mamba-offloaded"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, python, here = tmp_path_factory.mktemp("hybrids"), os.environ["KVATLAS_VLLM_PYTHON"], Path(__file__).parent
    subprocess.run([python, here.parent / "routing/make_model.py", folder], check=True)
    result = subprocess.run([python, "-B", here / "drive_vllm_hybrids.py", folder, str(REQUESTS)], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    return folder


def without_other_groups(records):
    """The same run with only the full-attention group's events, to show what following the others is worth."""
    full = None
    for record in records:
        if record["kind"] != "frames":
            yield record
            continue
        time, events, rank = msgpack.unpackb(base64.b64decode(record["payload_b64"]))
        if full is None:
            full = next(each["group_idx"] for each in events if each.get("kv_cache_spec_kind") == "full_attention")
        kept = [event for event in events if event.get("group_idx", full) == full]
        yield traffic.record_of("frames", msgpack.packb([time, kept, rank]))


def play(stage, route, records):
    engine = FakeEngine(replay=False)
    try:
        worker = follow(stage, engine, route)
        return predictions(worker, engine, records), worker.status()
    finally:
        engine.stop()


@pytest.mark.parametrize("name", EXACT + INEXACT)
def test_hits_are_predicted(stage, folder, name):
    records = [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
    results, status = play(stage, "serve", records)
    assert play(stage, "relay", records)[0] == results
    blind, _ = play(stage, "serve", without_other_groups(records))

    exact, blindly_exact = (sum(real == predicted for real, predicted in each) for each in (results, blind))
    errors = [predicted[1] - real[1] for real, predicted in results]
    hits, loads = sum(real[1] > 0 for real, _ in results), sum(real[1] > real[0] for real, _ in results)
    traffic.report(
        f"{name}: {exact} of {len(results)} exact, against {blindly_exact} from full attention alone; errors from "
        f"{min(errors)} to {max(errors)} tokens; {hits} hits, {loads} loads, {status['removed_blocks']} removals, "
        f"{records[0]['preemptions']} preemptions"
    )
    if name in IN_THE_TESTS:
        requests = [place for place, record in enumerate(records) if record["kind"] == "request"]
        traffic.save(f"vllm-0.36.0-{name}", records[: requests[RECORDED]])
    assert hits > len(results) / 4 and status["removed_blocks"] > 1000 and (loads > 0) == ("offloaded" in name)
    assert exact > blindly_exact
    assert exact == len(results) or name in INEXACT
