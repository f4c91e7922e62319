"""`choose`, on made-up evidence."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

import benchmark_lib as bl
from benchmark_lib.data.judgements import Agreement, ScoreRecord
from benchmark_lib.data.metrics import ComputeRecord, MemoryRecord, SpeedRecord
from benchmark_lib.questions.compare.measurement import with_drop
from benchmark_lib.questions.compare.objections import objections
from benchmark_lib.questions.compare.speedups import judge

P50, P99 = "speed_cpu_p50_ms", "speed_cpu_p99_ms"


def entry(
    speedup=1.0, noise=0.01, calls=500, error=0.0, wrong=None, examples=1000, peak=10.0, status="ok", uncounted=()
):
    return locals()


def compared(**entries):
    def result(name, e):
        speed = SpeedRecord(p50_ms=10 / e["speedup"], p99_ms=20 / e["speedup"], calls=e["calls"])
        return bl.BenchmarkResult(
            name=name,
            speed={"cpu": speed if e["status"] == "ok" else SpeedRecord(status=e["status"], reason="SIGSEGV.")},
            memory={"cpu": MemoryRecord(peak_mib=e["peak"])},
            compute=ComputeRecord(macs=5, uncounted=e["uncounted"]),
        )

    def score(e):
        each = (0.0,) * e["wrong"] + (1.0,) * (e["examples"] - e["wrong"])
        return ScoreRecord(value=sum(each) / len(each), per_example=each)

    scores = {name: score(e) for name, e in entries.items() if e["wrong"] is not None}
    return bl.Comparison(
        results={name: result(name, e) for name, e in entries.items()},
        speedups={name: {"cpu": judge(math.log(e["speedup"]), e["noise"], 0.02)} for name, e in entries.items()},
        agreement={n: Agreement(agrees=e["error"] < 0.05, relative_error=e["error"]) for n, e in entries.items()},
        scores={name: with_drop(own, next(iter(scores.values()))) for name, own in scores.items()},
    )


def test_a_decision_calls_nothing_faster_without_evidence():
    shown = repr(compared(base=entry(), fast=entry(2), lucky=entry(1.1, noise=0.5)).choose())
    assert "2.00× faster" in shown and "inconclusive (1.10×)" in shown and "1.10× faster" not in shown


@pytest.mark.parametrize(
    ("fast", "asked", "kind", "names"),
    [
        ({"status": "crashed"}, {}, "failed", ["SIGSEGV"]),
        ({"error": 0.3}, {}, "accuracy", ["base", "`max_drop=`"]),
        ({"wrong": 30}, {}, "accuracy", ["0.02", "`max_drop=`"]),
        ({"wrong": 30, "error": 0.3}, {"max_drop": 0.01}, "accuracy", ["0.03", "0.01"]),
        ({"wrong": 8, "error": 0.01}, {"max_drop": 0.01}, "accuracy", ["0.016", "12,000"]),
        ({"calls": 20}, {"limits": {P99: 50}}, "calls", ["steps=299"]),
        ({"peak": math.nan}, {"limits": {"memory_cpu_peak_mib": 50}}, "unchecked", ["peak memory"]),
        ({"peak": 60.0}, {"limits": {"memory_cpu_peak_mib": 50}}, "limit", ["60.0 MiB", "50.0 MiB"]),
        ({"uncounted": ("mine::op",)}, {"limits": {"compute_macs": 50}}, "unchecked", ["MACs"]),
        ({"noise": 2}, {}, None, ["`max_time`"]),
    ],
)
def test_a_candidate_qualifies_only_on_evidence(fast, asked, kind, names):
    found = compared(base=entry(wrong=0), fair=entry(1.5, wrong=0), fast=entry(**{"speedup": 3, "wrong": 0, **fast}))
    decision = found.choose(**asked)
    assert decision.name == "fair" and [*decision.reasons] == ["base", "fast"]
    assert next((one.kind for one in objections(found, "fast", decision.requirements, "cpu")), None) == kind
    assert all(name in decision.reasons["fast"] for name in names)
    assert "1.50" in decision.summary and decision.plot()._repr_png_()


def test_a_score_within_its_budget_outweighs_outputs_that_differ():
    found = compared(base=entry(wrong=0), int8=entry(3, wrong=2, error=0.3))
    assert (found.choose().name, found.choose(max_drop=0.01).name) == ("base", "int8")
    few = compared(base=entry(wrong=0, examples=9), same=entry(2, wrong=0, examples=9, error=1e-7))
    assert few.choose(max_drop=0).name == "same"
    assert (
        replace(few, agreement={"same": Agreement(agrees=True, relative_error=0.01)}).choose(max_drop=0).name == "base"
    )


def test_ties_go_to_the_earlier_and_a_miss_is_named():
    assert compared(a=entry(), b=entry(1.02)).choose().name == "a"
    found = compared(a=entry(), b=entry(2, peak=9.0), c=entry(2.02, peak=9.0), d=entry(1.5, peak=9.5))
    assert found.choose().name == found.choose(by="memory_cpu_peak_mib").name == "b"
    assert not any(map(str.isdigit, found.choose().reasons["c"])) and "1.33" in found.choose().reasons["d"]
    none = found.choose({P50: 1})
    assert (none.name, none.nearest, len(none.reasons)) == (None, "c", 4) and none.reasons["c"] in none.summary
    with pytest.raises(ValueError):
        none.apply(abs)
    for asked, message in (
        ({"max_drop": 0.1}, "`score=`"),
        ({"by": "p50"}, "p50"),
        ({"limits": {"nonsense": 1}}, "nonsense"),
    ):
        with pytest.raises(ValueError, match=message):
            found.choose(**asked)


def test_a_decision_is_saved_and_shown_with_names_as_text(tmp_path):
    compared(**{"base": entry(wrong=0), "<b>$int8$": entry(3, wrong=1)}).save(tmp_path / "comparison.json")
    decision = bl.load(tmp_path / "comparison.json").choose({P99: 10, P50: math.inf}, max_drop=0.01)
    decision.save(tmp_path / "decision.json")
    (loaded := bl.load(tmp_path / "decision.json")).to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert repr(loaded) == repr(decision) and loaded.requirements == decision.requirements and "<b>$" not in page
    assert page.index("Ship ") < page.index("<img") < page.index("Why not") < page.index("Environment")
    assert loaded.to_dataframe()["chosen"].tolist() == [False, True] and "| Why not |" in loaded.to_markdown()
    stored = bl.load(Path(__file__).parents[1] / "fixtures/decision.v2.json")
    assert stored.name == "torch int8, 1 layer in float" and stored.requirements.max_drop == 0.05 and stored.not_tried
