import json
import math
import os
from pathlib import Path

import pytest
import torch
from helpers import mlp

import benchmark_lib as bl
from benchmark_lib.data.format import VERSION, file_text

FIXTURES = Path(__file__).parents[1] / "fixtures"
KINDS = {"result": bl.BenchmarkResult, "comparison": bl.Comparison, "sweep": bl.Sweep}


def saved_form(found):
    return json.loads(file_text(found._kind, found._body()))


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
    assert contains(saved_form(found), json.loads(path.read_text()) | {"version": VERSION})


def test_the_figures_in_version_1_files():
    result, comparison, sweep = (bl.load(FIXTURES / f"{kind}.v1.json") for kind in KINDS)
    assert (result.size.num_params, result.compute.macs, len(result.speed["cpu"].samples_ms)) == (340, 1280, 5)
    assert result.speed["cuda"].status == "unsupported" and math.isnan(result.speed["cuda"].p50_ms)
    assert list(comparison.results) == ["float", "int8", "crashes", "broken"]
    assert comparison.agreement["broken"].max_abs_error == math.inf and comparison.scores["float"].value == 1
    assert sweep.results[-1].point == {"width": 8, "dtype": "torch.float64"}


def test_a_version_1_store_loads_as_a_sweep_and_is_left_alone(tmp_path):
    (path := tmp_path / "store.jsonl").write_bytes(
        content := (FIXTURES / "store.v1.jsonl").read_bytes() + b'{"key": "to'
    )
    found = bl.load(path)
    assert type(found) is bl.Sweep and [result.size.num_params for result in found.results] == [5, 5, 9, 9]
    assert found.axes == ["width", "dtype"] and path.read_bytes() == content


def test_version_2_files_open_whole():
    """These files are never regenerated."""
    result, profile, store = (
        bl.load(FIXTURES / name) for name in ("result.v2.json", "layers.v2.json", "store.v2.jsonl")
    )
    for found, name in ((result, "result"), (profile, "layers")):
        assert contains(
            saved_form(found), json.loads((FIXTURES / f"{name}.v2.json").read_text()) | {"version": VERSION}
        )
    assert result.as_dict()["norm_cpu_value"] == 5 and "Output norm" in repr(result)
    assert [layer.macs for layer in profile.layers] == [0, 16] and [r.compute.macs for r in store.results] == [8, 16]


@pytest.mark.parametrize("kind", "result comparison sweep layers diagnosis capacity decision".split())
def test_version_3_files_open_whole(kind):
    """These files are never regenerated."""
    path = FIXTURES / f"{kind}.v3.json"
    found = bl.load(path)
    assert found._kind == kind and '"severity"' in path.read_text()
    assert contains(saved_form(found), json.loads(path.read_text()) | {"version": VERSION})


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("notes/*.v2.json")), ids=lambda path: path.stem)
def test_version_2_files_with_notes_failures_and_bounds_open_whole(path):
    old = json.loads(path.read_text().replace('"wishes":', '"requirements":'))  # a decision's, since version 3
    assert contains(saved_form(bl.load(path)), old | {"version": VERSION})


def test_a_layer_profile_saves_and_loads(tmp_path):
    profile = bl.profile_layers(mlp(), torch.ones(2, 16), steps=3)
    profile.save(tmp_path / "layers.json")
    loaded = bl.load(tmp_path / "layers.json")
    assert type(loaded) is bl.LayerProfile and repr(loaded) == repr(profile) and loaded.spans == profile.spans
    assert loaded.to_dataframe().equals(profile.to_dataframe()) and loaded.environment["torch"] == torch.__version__
    loaded.to_html(tmp_path / "layers.html")
    assert "data:image/png" in (tmp_path / "layers.html").read_text() and "| Params |" in loaded.to_markdown()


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
    assert saved_form(found) == saved_form(expected)


GOOD = (FIXTURES / "result.v1.json").read_bytes() if FIXTURES.exists() else b""


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (GOOD[:500], "line"),
        (b"", ""),
        (b"name,value\n", "JSON"),
        (b"PK\x03\x04\x80\x81", "JSON"),
        (b"[" * 100_000, "JSON"),
        (b'{"name": "other"}', "benchmark_lib"),
        (GOOD.replace(b'"version": 1', b'"version": 99'), "99"),
        (GOOD.replace(b'"kind": "result"', b'"kind": "poem"'), "'poem'"),
        (GOOD.replace(b'"num_params": 340', b'"num_params": "many"'), "num_params"),
        (GOOD.replace(b'"status": "ok"', b'"status": null'), "status"),
        (GOOD.replace(b'"status": "ok"', b'"status": "ok", "note_codes": {"reason": {"code": "x"}}'), "severity"),
        (GOOD.replace(b'"records"', b'"wreckords"'), "'records'"),
        (b'{"format": "benchmark_lib", "version": 2, "kind": "sweep", "results": []}', "result"),
        (b'{"format": "benchmark_lib", "version": 2, "kind": "layers", "profile": {}}', "result"),
        (b'{"format": "benchmark_lib", "version": 2, "kind": "diagnosis", "diagnosis": {}}', "result"),
        (b'{"format": "benchmark_lib", "version": 2, "kind": "capacity", "capacity": {}}', "result"),
        (b'{"format": "benchmark_lib.sweep_store"}\n{}\n', "version"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_named_with_its_fault(content, names, tmp_path):
    (tmp_path / "file.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"file\.json .*{names}"):
        bl.load(tmp_path / "file.json")


def test_a_file_that_is_too_large_or_missing(tmp_path):
    with pytest.raises(ValueError, match=r"file\.json") as raised:
        bl.load(tmp_path / "file.json")
    assert isinstance(raised.value.__cause__, FileNotFoundError)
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


def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    (path := tmp_path / "file.json").touch(mode=0o600)
    bl.load(FIXTURES / "result.v1.json").save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_saving_through_a_link_replaces_the_file_that_it_leads_to(tmp_path):
    (tmp_path / "real.json").write_text("old")
    (link := tmp_path / "link.json").symlink_to("real.json")
    bl.load(FIXTURES / "result.v1.json").save(link)
    assert link.is_symlink() and bl.load(tmp_path / "real.json").size.num_params == 340
