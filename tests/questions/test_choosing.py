"""`choose`, on made-up evidence."""

import cProfile
import json
import math
import pstats
from dataclasses import replace
from pathlib import Path

import pytest

import benchmark_lib as bl
from benchmark_lib.base.notes import Note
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
        ({"wrong": 30}, {}, "accuracy", ["0.03", "`max_drop=`"]),
        ({"wrong": 30, "error": 0.3}, {"max_drop": 0.01}, "accuracy", ["0.03", "0.01"]),
        ({"wrong": 8, "error": 0.01}, {"max_drop": 0.01}, "accuracy", ["0.0157", "12,000"]),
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


def rescored(found, **each):
    scores = {name: ScoreRecord(value=sum(own) / len(own), per_example=tuple(own)) for name, own in each.items()}
    return replace(found, scores={name: with_drop(own, scores["base"]) for name, own in scores.items()})


def test_the_evidence_that_serves_for_one_candidate_does_not_for_one_of_twenty():
    close = entry(2, wrong=3, error=0.3)
    assert compared(base=entry(wrong=0), close=close).choose(max_drop=0.01).name == "close"
    rivals = {f"rival {n}": entry(3, wrong=12, error=0.3) for n in range(19)}
    assert compared(base=entry(wrong=0), close=close, **rivals).choose(max_drop=0.01).name == "base"


@pytest.mark.parametrize(
    ("scores", "chosen"),
    [
        ([80, 0, 60, 70], "fast"),
        ([80.00001, 0, 59.99999, 69.99999], "fast"),
        ([80, 0, 60, 69], "base"),
        ([0, 80, 60, 70], "base"),
    ],
)
def test_only_a_score_that_is_the_same_needs_no_interval(scores, chosen):
    found = rescored(compared(base=entry(), fast=entry(2, error=1e-6)), base=[80, 0, 60, 70], fast=scores)
    assert found.choose().name == found.choose(max_drop=0).name == found.choose(max_drop=1).name == chosen


@pytest.mark.parametrize("by", ["speed_cpu_mean_ms", "speed_cpu_samples_per_s"])
def test_a_mean_is_judged_by_itself_and_not_by_the_median(by):
    def with_mean(speedup, mean_ms):
        found = compared(base=entry(), other=entry(speedup))
        for result, own_ms in zip(found.results.values(), (10, mean_ms), strict=True):
            result.speed["cpu"] = replace(result.speed["cpu"], mean_ms=own_ms, samples_per_s=1e3 / own_ms)
        return found.choose(by=by).name

    names = [with_mean(5, 20), with_mean(0.5, 5), with_mean(1.06, 9.4), with_mean(1, 9.4)]
    assert names == ["base", "other", "other", "base"]


def test_choosing_and_showing_cost_in_proportion_to_the_candidates():
    def calls(count):
        found = compared(**{f"variant {n}": entry(1 + n, wrong=0, examples=10) for n in range(count)})
        profile = cProfile.Profile()
        profile.runcall(lambda: (repr(found.choose(max_drop=0.5)), repr(found), found.fastest()))
        return pstats.Stats(profile).total_calls

    calls(2)  # for its imports
    assert calls(60) < 13 * calls(6)


def test_a_decision_shows_what_disturbed_any_timing_and_asks_for_no_second_score():
    found = compared(base=entry(wrong=0), fast=entry(3, wrong=0), slow=entry(0.5, wrong=0))
    notes = {name: Note(f"Trouble for {name}.", "busy", "disturbed") for name in found.results}
    for name, result in found.results.items():
        result.speed["cpu"] = replace(result.speed["cpu"], notes=(notes[name],))
    asking = Note("Pass a score.", "one_prediction")
    found.agreement["fast"] = replace(found.agreement["fast"], notes=(asking,))
    shown = found.choose().to_markdown()
    assert all(note in shown for note in notes.values())
    assert asking not in shown + found.to_markdown() and asking in replace(found, scores={}).to_markdown()


def test_every_candidate_has_its_name_and_its_own_look_in_a_legend():
    found = compared(**{f"_{n}": entry(1 + n) for n in range(30)})
    (radar,) = found.plot("radar", [P50, P99, "compute_macs"]).legends
    (decision,) = found.choose().plot().legends
    for legend in (radar, decision):
        assert [text.get_text().split()[0] for text in legend.get_texts()] == list(found.results)
        assert len({(line.get_color(), line.get_marker()) for line in legend.get_lines()}) == 30


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data["comparison"]["candidates"][1]["result"].update(name="renamed"),
        lambda data: data["comparison"]["candidates"][1]["result"].update(name="base"),
        lambda data: data["comparison"]["candidates"][0].update(score=None),
        lambda data: data["decision"]["requirements"].update(by="nonsense"),
    ],
)
def test_a_decision_whose_parts_do_not_fit_is_refused_on_loading(tmp_path, edit):
    path = tmp_path / "edited.json"
    compared(base=entry(wrong=0), slow=entry(0.5, wrong=0)).choose(max_drop=0.1).save(path)
    data = json.loads(path.read_text())
    edit(data)
    path.write_text(json.dumps(data))
    with pytest.raises(ValueError, match=path.name):
        bl.load(path)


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


def test_the_summary_gives_only_the_evidence_on_which_the_winner_qualified():
    found = compared(base=entry(wrong=0, examples=5), int8=entry(2, wrong=0, examples=5))
    found.agreement["int8"] = Agreement(agrees=True, relative_error=0.01, argmax_match=0.976)
    summary = found.choose().summary
    assert "2.4%" in summary and "same" not in summary and "score" not in summary


@pytest.mark.parametrize("slow", [entry(0.92, noise=0.075), entry(0.7, noise=0.5)])
def test_a_reason_gives_no_ratio_beside_an_inconclusive_verdict(slow):
    found = compared(base=entry(), slow=slow)
    assert found.speedup("slow").verdict == "inconclusive"
    assert not any(map(str.isdigit, found.choose().reasons["slow"]))


def test_a_single_number_has_a_drop_without_an_interval():
    score = with_drop(ScoreRecord(value=0.5), ScoreRecord(value=0.75))
    assert score.drop == 0.25 and math.isnan(score.drop_low) and math.isnan(score.drop_high)
