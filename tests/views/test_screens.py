"""What a user sees in a terminal of 80 columns."""

import re
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import QUICK, mlp, quick_benchmark
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.extend import Backend

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def widest(text):
    return max(map(len, text.splitlines()))


SAVED = [path for path in sorted(FIXTURES.rglob("*.v?.json")) if '"format": "benchmark_lib"' in path.read_text()]


@pytest.mark.parametrize("path", SAVED, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_every_kind_of_result_fits(path):
    assert widest(replace(bl.load(path)._report(), code="").to_text()) <= 80


def test_a_sound_result_lists_no_note():
    result, _ = quick_benchmark(mlp(), torch.ones(1, 16), metrics=["size", "compute", "speed", "energy"])
    report = result._report()
    assert {code_of(remark.text) for remark in report.listed()} <= {"noisy", "busy"}
    assert re.search(r"Latency p99 .* \(rough\)", repr(result)) and "299" in report.footer()
    assert all(note in report.footer() for note in result.energy["cpu"].notes)
    assert "CO2" in report.footer() and not re.search("RAPL|malloc", repr(result))


def test_the_whole_screen_of_a_troubled_result():
    assert repr(bl.load(FIXTURES / "notes/result.v2.json")) + "\n" == (FIXTURES / "notes/result.txt").read_text("utf-8")


def test_ten_candidates_with_long_names_keep_every_name_and_figure():
    found = bl.load(FIXTURES / "comparison.v1.json")
    names = [f"distilbert/distilbert-base-uncased-finetuned-sst-2-english, variant {n}" for n in range(10)]
    fields = ("results", "speedups", "agreement", "scores")
    many = replace(found, **{field: dict.fromkeys(names, getattr(found, field)["int8"]) for field in fields})
    text = repr(many)
    assert widest(text) <= 80 and all(f"variant {n}" in text for n in range(10))
    assert all(cell in text for table in many._report().tables for row in table.rows for cell in row[1:])


def test_repeated_blocks_are_shown_once_and_add_up():
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in range(100)]
    profile = bl.profile_layers(nn.Sequential(*blocks, nn.Linear(64, 2)), torch.ones(8, 64), **QUICK)
    assert widest(repr(profile)) <= 80 and len(profile._report().tables[0].rows) == 6
    assert "0–99 (100 × Sequential)" in repr(profile)
    time_panel, macs_panel = profile.plot().axes
    assert "0–99.0 (Linear)" in [label.get_text() for label in time_panel.get_yticklabels()]
    assert [sum(bar.get_width() for bar in axes.patches) for axes in (time_panel, macs_panel)] == pytest.approx([1, 1])


def test_a_device_that_did_not_run_gets_no_panel():
    with pytest.warns(bl.BenchmarkWarning):
        found = bl.compare({"a": mlp(), "b": mlp()}, torch.ones(1, 16), devices=["cpu", "cuda:99"], **QUICK)
    for figure, panels in ((found.plot(), 1), (found.results["a"].plot(), 2)):
        assert len(figure.axes) == panels and "cuda:99" in figure.get_supxlabel()


class Slow(Backend):
    name = "a_backend_that_takes_its_time"

    def prepare(self, model, samples, device):
        time.sleep(2.5)
        return model


@pytest.mark.parametrize("isolate", [True, False])
def test_progress_moves_through_a_long_preparation(capsys, isolate):
    bl.measure_speed(mlp(), torch.ones(1, 16), backend=Slow(), isolate=isolate, progress=True, **QUICK)
    lines = {line.strip() for line in capsys.readouterr().err.split("\r") if line.strip().endswith(" s)")}
    assert len({line for line in lines if line.startswith(f"preparing {Slow.name} on cpu")}) > 1
    assert max(map(len, lines)) < 80
