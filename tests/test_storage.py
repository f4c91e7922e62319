import json
import math
import os
from pathlib import Path

import pytest

import benchmark_lib as bl
from benchmark_lib import storage
from benchmark_lib.sweeps.store import Store

FIXTURES = Path(__file__).parent / "fixtures"
KINDS = {"result": bl.BenchmarkResult, "comparison": bl.Comparison, "sweep": bl.Sweep}


def contains(new, old):
    """Whether everything in `old` is in `new`, which a later release may have added to."""
    if isinstance(old, dict):
        return all(key in new and contains(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(contains, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_files_open_whole(kind):
    """These files are never regenerated."""
    path = FIXTURES / f"{kind}.v1.json"
    found = bl.load(path)
    assert type(found) is KINDS[kind]
    assert contains(json.loads(storage.dumps(found)), json.loads(path.read_text()) | {"version": storage.VERSION})


def test_the_figures_in_version_1_files():
    result, comparison, sweep = (bl.load(FIXTURES / f"{kind}.v1.json") for kind in KINDS)
    assert (result.size.num_params, result.compute.macs, len(result.speed["cpu"].samples_ms)) == (340, 1280, 5)
    assert result.speed["cuda"].status == "unsupported" and math.isnan(result.speed["cuda"].p50_ms)
    assert list(comparison.results) == ["float", "int8", "crashes", "broken"]
    assert comparison.agreement["broken"].max_abs_error == math.inf and comparison.scores["float"].value == 1
    assert sweep.results[-1].point == {"width": 8, "dtype": "torch.float64"}


def test_a_version_1_store_opens_whole(tmp_path):
    (tmp_path / "store.jsonl").write_bytes((FIXTURES / "store.v1.jsonl").read_bytes())
    results = Store(tmp_path / "store.jsonl", {"steps": 5, "something newer": 1}).results
    assert [result.size.num_params for result in results.values()] == [5, 5, 9, 9]


def test_a_points_key_never_changes():
    import torch

    from benchmark_lib.sweeps.grid import stable_key

    assert stable_key({"width": 4, "dtype": torch.float32}) + "-0" in (FIXTURES / "store.v1.jsonl").read_text()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t", ensure_ascii=False).encode(),
        lambda text: json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)))).encode(),
    ],
    ids=["bom and crlf", "utf-16", "sorted", "reversed"],
)
def test_a_file_that_went_through_an_editor_loads_the_same(kind, resave, tmp_path):
    clean = FIXTURES / f"{kind}.v1.json"
    (tmp_path / "file.json").write_bytes(resave(clean.read_text()))
    found, expected = bl.load(tmp_path / "file.json"), bl.load(clean)
    assert repr(found) == repr(expected) and found.to_dataframe().equals(expected.to_dataframe())
    assert json.loads(storage.dumps(found)) == json.loads(storage.dumps(expected))


GOOD = (FIXTURES / "result.v1.json").read_bytes() if FIXTURES.exists() else b""


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (GOOD[:500], "truncated"),
        (b"", "empty"),
        (b"name,value\n", "not JSON"),
        (b"PK\x03\x04\x80\x81", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"name": "other"}', "not a benchmark_lib file"),
        (GOOD.replace(b'"version": 1', b'"version": 2'), "newer release"),
        (GOOD.replace(b'"num_params": 340', b'"num_params": "many"'), "num_params"),
        (GOOD.replace(b'"records"', b'"wreckords"'), "'records' is missing"),
        (b'{"format": "benchmark_lib.sweep_store"}\n{}\n', "`store=`"),
    ],
    ids=range(10),
)
def test_a_bad_file_names_the_cause(content, says, tmp_path):
    (tmp_path / "file.json").write_bytes(content)
    with pytest.raises(ValueError, match=says):
        bl.load(tmp_path / "file.json")


def test_a_file_that_is_too_large_or_missing(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        bl.load(tmp_path / "file.json")
    (tmp_path / "file.json").touch()
    os.truncate(tmp_path / "file.json", 2**40)
    with pytest.raises(ValueError, match="256 MiB"):
        bl.load(tmp_path / "file.json")


def test_saving_is_strict_and_atomic(tmp_path, monkeypatch):
    comparison = bl.load(FIXTURES / "comparison.v1.json")
    comparison.save(path := tmp_path / "file.json")
    before = path.read_text()
    json.loads(before, parse_constant=pytest.fail)
    monkeypatch.setattr(os, "fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bl.load(FIXTURES / "result.v1.json").save(path)
    assert path.read_text() == before and os.listdir(tmp_path) == ["file.json"]
