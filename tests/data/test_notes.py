"""Notes keep their codes through files, and reports go by those codes alone."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import quick_benchmark
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import Note, code_of
from benchmark_lib.data.metrics import EnergyRecord, SpeedRecord
from benchmark_lib.extend import Backend

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHOWN = json.loads((FIXTURES / "notes/shown.json").read_text(encoding="utf-8"))
MINE = Note("It was raining.", "rain", "disturbed", "p50_ms")


def shown(found):
    report = found._report()
    listed = [f"{'!' if remark.is_failure else '-'} {remark.about}: {remark.text}" for remark in report.listed()]
    return {"listed": listed, "footer": report.footer()}


def reloaded(found, folder):
    found.save(folder / "file.json")
    return bl.load(folder / "file.json")


def timed(**fields):
    return bl.BenchmarkResult(name="net", speed={"cpu": SpeedRecord(p50_ms=1.0, **fields)})


@pytest.mark.parametrize("name", SHOWN)
def test_old_files_show_their_notes_as_they_did(name, tmp_path):
    """`shown.json` was written by the last code that stored notes without codes, and is never regenerated."""
    found = bl.load(FIXTURES / name)
    for one in (found, reloaded(found, tmp_path)):
        now = shown(one)
        if isinstance(one, bl.Decision):  # which also repeats the notes of its comparison
            now["listed"] = [line for line in now["listed"] if line in SHOWN[name]["listed"]]
        assert now == SHOWN[name]


def test_an_old_baseline_still_says_that_the_machine_was_busy(tmp_path):
    saved = json.loads((FIXTURES / "result.v1.json").read_text())
    for record in saved["result"]["records"]:
        record["notes"] = ["The machine was busy: other programs used 1.5 cores. Stop them, or lower `threads`."]
    (tmp_path / "old.json").write_text(json.dumps(saved))
    with pytest.raises(bl.InconclusiveError):
        bl.check(bl.load(FIXTURES / "result.v1.json"), baseline=tmp_path / "old.json")


def test_codes_come_back_from_a_file_wherever_a_note_can_be(tmp_path):
    decision = bl.load(FIXTURES / "notes/decision.v2.json")
    comparison = decision.comparison
    comparison = replace(
        comparison,
        notes=(MINE,),
        results=comparison.results | {"plain": replace(timed(reason=MINE, notes=("Mine.", MINE)), name="plain")},
        agreement=comparison.agreement | {"leaky": replace(comparison.agreement["leaky"], reason=MINE)},
    )
    loaded = reloaded(replace(decision, comparison=comparison, notes=(MINE,), reasons={"leaky": MINE}), tmp_path)
    speed = loaded.comparison.results["plain"].speed["cpu"]
    notes = [*loaded.notes, loaded.reasons["leaky"], *loaded.comparison.notes, speed.reason, speed.notes[1]]
    notes.append(loaded.comparison.agreement["leaky"].reason)
    assert [(note, vars(note)) for note in notes] == [(MINE, vars(MINE))] * 6
    assert speed.notes[0] == "Mine." and code_of(speed.notes[0]) == ""


def test_the_words_of_a_new_note_decide_nothing(tmp_path):
    lookalikes = ("CO2 is for the birds.", "The machine was busy.")
    result = reloaded(timed(notes=(*lookalikes, MINE, Note("Hm.", "odd", "wrong"))), tmp_path)
    assert [remark.text for remark in result._report().listed()] == ["Hm.", MINE, *lookalikes]
    bl.check(result, baseline=result)


def test_a_fact_is_shown_only_with_its_figure():
    fact = Note("It is for Mars.", "grid", "fact", "co2_eq_g")
    result = bl.BenchmarkResult(name="net", energy={"cpu": EnergyRecord(joules=1.0, co2_eq_g=1.0, notes=(fact,))})
    assert shown(result) == {"listed": [], "footer": fact}
    assert shown(bl.Sweep(results=[result])) == {"listed": [], "footer": ""}  # a sweep has no column for CO2


def test_roughness_follows_from_the_count_of_calls():
    assert "299" in shown(timed(p99_ms=2.0, calls=298))["footer"]
    assert shown(timed(p99_ms=2.0, calls=299)) == {"listed": [], "footer": ""}
    (remark,) = timed(p99_ms=2.0, calls=1000, independent_calls=100)._report().listed()
    assert code_of(remark.text) == "rough" and "steps=3588" in remark.text


@torch.library.custom_op("test_notes::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x / 0


class Troubled(nn.Linear):
    """It leaks, gives infinities and calls an op that has no formula."""

    def forward(self, x):
        self.kept = [*getattr(self, "kept", []), super().forward(x)]
        return unknown(self.kept[-1])


class Wrong(Backend):
    name = "wrong"

    def prepare(self, model, samples, device):
        return lambda x: -model(x)


@pytest.mark.parametrize("options", [{"backend": Wrong()}, {"workload": bl.Serving(500)}], ids=["backend", "served"])
def test_every_note_that_a_troubled_run_gets_has_a_code(options):
    result, _ = quick_benchmark(Troubled(16, 4096), torch.ones(4, 16), **options)
    notes = [note for *_, record in result.records() for note in record.notes]
    assert len(notes) >= 4 and [note for note in notes if not code_of(note)] == []
    assert "rough" not in map(code_of, notes)
