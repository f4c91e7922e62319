"""Stores that earlier code wrote. They are never regenerated: a failure here means that a user's store is turned away.

`stores.v1` and `stores.v2` are from the two releases, and `stores.v2.inputs` from the last code to write version 2.
`stores.v3` has the present format, and keys of version 4.
"""

import json
import sys
from pathlib import Path

import pytest
import stored_sweeps
import torch

import benchmark_lib as bl

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORES = sorted(path.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("stores.*/*.jsonl"))
SWEEPS = stored_sweeps.SWEEPS | stored_sweeps.SWEEPS_SINCE_V2 | stored_sweeps.SWEEPS_SINCE_CHOICE
HOLDING_A_PATH = {"file", "onnx_options", "aot_inductor_options", "openvino_options"}
HOLDING_OWN_CODE = {
    *("plain", "training", "backend_axis", "candidate", "candidate_devices", "by_module", "axes_of_ours"),
    *("own_backend", "own_runtime", "own_metric", "file_from_build"),
}


def lines_of(fixture):
    """The store's header and points, as if this machine and its libraries had written them."""
    name = Path(fixture).stem
    if name in HOLDING_OWN_CODE and sys.version_info[:2] != (3, 11):
        pytest.skip("a function is known by its bytecode, and these were written on Python 3.11")
    if name == "batches_generation" and not torch.__version__.startswith("2.14"):
        pytest.skip("this model holds torch's own code, and the store was written on torch 2.14")
    if name in HOLDING_A_PATH and sys.platform != "linux":
        pytest.skip("the file's path is the same in each run only by way of /proc")
    header, *points = map(json.loads, (FIXTURES / fixture).read_text().splitlines())
    header["identity"] = {key: value for key, value in header["identity"].items() if "machine" not in key}
    for point in points:
        environment = point["result"]["environment"]
        point["result"]["environment"] = {key: environment[key] for key in environment if "version." not in key}
    return header, points


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store.jsonl"


def write(store, lines):
    store.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize("fixture", STORES)
def test_a_store_resumes_without_measuring_a_finished_point(fixture, store, monkeypatch):
    # Workers would take most of the time. Only version 1 knows its policy, and only that one sweep has a timeout.
    if not fixture.startswith("stores.v1") and Path(fixture).stem != "batches_compiled":
        monkeypatch.setitem(stored_sweeps.FEW, "isolate", False)
    header, points = lines_of(fixture)
    write(store, [header, *points])
    before = store.read_text()
    found = SWEEPS[Path(fixture).stem](store)
    assert store.read_text() == before  # a point that is measured is appended
    assert [result.environment["host"] for result in found.results] == ["example"] * len(points)


@pytest.mark.parametrize("fixture", [name for name in STORES if Path(name).stem == "batches"])
def test_a_missing_point_joins_the_store_under_its_old_key_and_all_of_it_opens(fixture, store):
    header, points = lines_of(fixture)
    write(store, [header, points[0]])
    kept, new = SWEEPS["batches"](store).results
    (speed,) = (record for record in points[0]["result"]["records"] if record["metric"] == "speed")
    assert list(kept.speed["cpu"].samples_ms) == speed["samples_ms"]
    assert new.setup["steady_malloc"] == header["identity"]["steady_malloc"]  # whatever the default is now
    assert json.loads(store.read_text().splitlines()[2])["key"] == points[1]["key"]
    opened = bl.load(store).results
    assert [result.speed["cpu"].samples_ms for result in opened] == [one.speed["cpu"].samples_ms for one in (kept, new)]
    assert [result.speed["cpu"].notes for result in opened] == [one.speed["cpu"].notes for one in (kept, new)]


@pytest.mark.parametrize("fixture", [name for name in STORES if Path(name).stem == "own_metric"])
def test_an_old_store_still_refuses_another_metric(fixture, store):
    header, points = lines_of(fixture)
    write(store, [header, *points])
    with pytest.raises(ValueError, match="workload code"):
        stored_sweeps.one_batch(store, stored_sweeps.constant(), metrics=["size", stored_sweeps.OutputTotal(3)])


def test_keys_from_a_newer_release_are_refused(store):
    header, points = lines_of("stores.v2/batches.jsonl")
    write(store, [header | {"key_version": 99}, *points])
    with pytest.raises(ValueError, match="version 99"):
        SWEEPS["batches"](store)
