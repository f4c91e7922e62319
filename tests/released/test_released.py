"""What release 0.1.0 offered and wrote. The fixtures were made by that release, and are never regenerated."""

import json
import sys
from pathlib import Path

import pytest
import released_calls
import torch

from benchmark_lib.questions.sweep.plan import Plan

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = json.loads((FIXTURES / "released.0.1.0.json").read_text())
CORRECTED = {
    ("device", "'cpu'"): "None",  # a model on a GPU was measured on the CPU
    ("steady_malloc", "True"): "False",  # latencies were lower than a user's own loop gets
}


def test_each_function_and_method_takes_what_it_took():
    now = released_calls.interface()
    for name, released in RELEASED["interface"].items():
        expected = [[key, kind, CORRECTED.get((key, default), default)] for key, kind, default in released]
        assert [parameter for parameter in expected if parameter not in now[name]] == [], name
        positional = [parameter for parameter in expected if parameter[1].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
        assert all(default != "required" for *_, default in (p for p in now[name] if p not in expected)), name


@pytest.mark.parametrize("part", ["flags", "flat_keys"])
def test_no_flag_or_flat_key_is_gone(part):
    now = getattr(released_calls, part)()
    assert [(group, name) for group, names in RELEASED[part].items() for name in names if name not in now[group]] == []


@pytest.mark.parametrize(
    ("name", "fixture"),
    [*((name, f"stores.v1/{name}.jsonl") for name in released_calls.SWEEPS), ("plain", "store.v2.jsonl")],
)
def test_a_store_resumes_without_measuring_a_finished_point(name, fixture, tmp_path, monkeypatch):
    if name in ("plain", "training", "backend_axis") and sys.version_info[:2] != (3, 11):
        pytest.skip("a function is known by its bytecode, and these were written on Python 3.11")
    if name == "batches_generation" and torch.__version__ < "2.14":
        pytest.skip("this model holds torch's own code, and the store was written on torch 2.14")
    header, *points = (FIXTURES / fixture).read_text().splitlines()
    header = json.loads(header)
    # This may be another machine. Everything else must match as it stands.
    header["identity"] = {key: value for key, value in header["identity"].items() if "machine" not in key}
    (store := tmp_path / "store.jsonl").write_text(f"{json.dumps(header)}\n{points[0]}\n")
    measured, measure = [], Plan.measure
    monkeypatch.setattr(
        Plan, "measure", lambda self, point, *rest: measured.append(point) or measure(self, point, *rest)
    )
    kept, new = released_calls.SWEEPS[name](store).results
    (stored,) = (record for record in json.loads(points[0])["result"]["records"] if record["metric"] == "speed")
    assert list(kept.speed["cpu"].samples_ms) == stored["samples_ms"] and measured == [new.point]
    assert kept.setup["steady_malloc"] and new.setup["steady_malloc"]  # as the store was made, whatever the default
    assert json.loads(store.read_text().splitlines()[2])["key"] == json.loads(points[1])["key"]
