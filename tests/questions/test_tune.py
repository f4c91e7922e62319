"""`choose` on made-up evidence, every recipe's own code, and whole searches."""

import copy
import math
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import segfault
from torch import nn

import benchmark_lib as bl
from benchmark_lib.cli.commands import main
from benchmark_lib.data.judgements import Agreement, ScoreRecord
from benchmark_lib.data.metrics import ComputeRecord, MemoryRecord, SpeedRecord
from benchmark_lib.devices.settings import read_settings
from benchmark_lib.questions.compare.entrants import with_drop
from benchmark_lib.questions.compare.race import judge
from benchmark_lib.questions.tune.catalog import RECIPES
from benchmark_lib.questions.tune.conversions import TorchInt8
from benchmark_lib.questions.tune.recipe import Case, Recipe, Variant
from benchmark_lib.questions.tune.snippets import applied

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
    ("fast", "wishes", "says"),
    [
        ({"status": "crashed"}, {}, "It did not run (crashed). SIGSEGV."),
        ({"error": 0.3}, {}, "outputs differ"),
        ({"wrong": 30}, {}, "To allow that, pass `max_drop=`"),
        ({"wrong": 30, "error": 0.3}, {"max_drop": 0.01}, "drops by 0.03, more than the 0.01"),
        ({"wrong": 8, "error": 0.01}, {"max_drop": 0.01}, "score more examples"),
        ({"calls": 20}, {"limits": {P99: 50}}, "steps=299"),
        ({"peak": math.nan}, {"limits": {"memory_cpu_peak_mib": 50}}, "peak memory is not known"),
        ({"peak": 60.0}, {"limits": {"memory_cpu_peak_mib": 50}}, "60.0 MiB, over your limit of 50.0 MiB"),
        ({"uncounted": ("mine::op",)}, {"limits": {"compute_macs": 50}}, "only a lower bound"),
        ({"noise": 2}, {}, "too noisy to tell"),
    ],
)
def test_a_candidate_qualifies_only_on_evidence(fast, wishes, says):
    found = compared(base=entry(wrong=0), fair=entry(1.5, wrong=0), fast=entry(**{"speedup": 3, "wrong": 0, **fast}))
    decision = found.choose(**wishes)
    assert decision.name == "fair" and says in decision.reasons["fast"] and [*decision.reasons] == ["base", "fast"]
    assert decision.summary.startswith("Ship fair. It is 1.50 times faster") and decision.plot()._repr_png_()


def test_a_score_within_its_budget_outweighs_outputs_that_differ():
    found = compared(base=entry(wrong=0), int8=entry(3, wrong=2, error=0.3))
    assert (found.choose().name, found.choose(max_drop=0.01).name) == ("base", "int8")
    few = compared(base=entry(wrong=0, examples=9), same=entry(2, wrong=0, examples=9, error=1e-7))
    assert few.choose(max_drop=0).name == "same"
    assert (
        replace(few, agreement={"same": Agreement(agrees=True, relative_error=0.01)}).choose(max_drop=0).name == "base"
    )


def test_ties_go_to_the_earlier_and_a_miss_is_named():
    assert compared(a=entry(), b=entry(1.02)).choose().summary.startswith("Keep it as it is")
    found = compared(a=entry(), b=entry(2, peak=9.0), c=entry(2.02, peak=9.0), d=entry(1.5, peak=9.5))
    assert found.choose().name == found.choose(by="memory_cpu_peak_mib").name == "b"
    assert "about as fast as b" in found.choose().reasons["c"] and "1.33 times slower" in found.choose().reasons["d"]
    none = found.choose({P50: 1})
    assert (none.name, none.nearest, len(none.reasons)) == (None, "c", 4) and "The nearest is c" in repr(none)
    with pytest.raises(ValueError, match="nothing to apply"):
        none.apply(abs)
    for wishes, message in (
        ({"max_drop": 0.1}, "`score=`"),
        ({"by": "p50"}, "Unknown key"),
        ({"limits": {"x": 1}}, "key"),
    ):
        with pytest.raises(ValueError, match=message):
            found.choose(**wishes)


def test_a_decision_is_saved_and_shown_with_names_as_text(tmp_path):
    compared(**{"base": entry(wrong=0), "<b>$int8$": entry(3, wrong=1)}).save(tmp_path / "comparison.json")
    decision = bl.load(tmp_path / "comparison.json").choose({P99: 10, P50: math.inf}, max_drop=0.01)
    decision.save(tmp_path / "decision.json")
    (loaded := bl.load(tmp_path / "decision.json")).to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert repr(loaded) == repr(decision) and loaded.wishes == decision.wishes and "<b>$" not in page
    assert page.index("Ship ") < page.index("<img") < page.index("Why not") < page.index("Environment")
    assert loaded.to_dataframe()["chosen"].tolist() == [False, True] and "| Why not |" in loaded.to_markdown()
    stored = bl.load(Path(__file__).parents[1] / "fixtures/decision.v2.json")
    assert stored.name == "torch int8, 1 layer in float" and stored.wishes.max_drop == 0.05 and stored.not_tried


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.words = nn.Conv2d(2, 4, 3), nn.Embedding(9, 16)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 3))

    def forward(self, image, unused=None, ids=None, **ignored):
        image = self.conv(image).flatten(1)
        return {"logits": self.head(image + self.words(ids).mean(1)), "image": image}


def net_sample(batch, length):
    ids = torch.randint(9, (batch, length))
    return bl.Inputs(torch.rand(batch, 2, 4, 4), types=0 * ids, ids=ids)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_each_recipes_code_runs_without_this_library(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    case = Case(model := Net(), [net_sample(1, 3), net_sample(1, 5)])
    if "Install" in recipe.obstacle(case):
        pytest.skip(recipe.obstacle(case))
    state, variables, threads = copy.deepcopy(model.state_dict()), dict(os.environ), torch.get_num_threads()
    settings = read_settings()
    tuned = applied(code := Variant((recipe,)).code(case), model)
    for sample in (case.samples[0], net_sample(3, 7))[: 1 if "torch.compile" in code else 2]:
        expected, found = (call(*sample.args, **sample.kwargs) for call in (model, tuned))
        assert found.keys() == expected.keys() and not found["logits"].requires_grad
        assert (found["logits"] - expected["logits"]).abs().max() < (0.05 if recipe.rounds_to else 1e-4)
    assert read_settings() == settings
    if recipe.is_foreign and not recipe.replays:  # a worker loads the runtime's files again
        assert bl.measure_speed(tuned, case.samples[0], steps=1, warmup=0).calls == 1
    assert "benchmark_lib" not in code and not os.listdir() and torch.get_num_threads() == threads and model.training
    assert all(torch.equal(old, model.state_dict()[name]) for name, old in state.items())
    assert variables.keys() >= {name for name in os.environ if "TELEMETRY" in name}


def fragile(width, features=16):
    """Its first layer sees one huge feature, which it ignores."""
    torch.manual_seed(0)
    layers = [nn.Linear(features, width), *(nn.Linear(width, width) for _ in range(3)), nn.Linear(width, 4)]
    model, x = nn.Sequential(*(part for layer in layers for part in (layer, nn.Identity()))), torch.randn(400, features)
    x[:, 0], model[0].weight.data[:, 0] = 1e4, 0
    return model.requires_grad_(False), x


@pytest.mark.parametrize("recipe", [r for r in RECIPES if r.rounds_to == "int8"], ids=lambda recipe: recipe.name)
def test_each_int8_recipe_can_leave_a_layer_in_float(recipe, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model: model)
    model, x = fragile(32, features=32)  # some releases of torchao pass over narrower layers
    if "Install" in recipe.obstacle(case := Case(model, [bl.Inputs(x)])):
        pytest.skip(recipe.obstacle(case))
    whole, mixed = (applied(Variant((recipe,), kept).code(case), model)(x) - model(x) for kept in ((), ("0",)))
    assert 0 < mixed.norm() < whole.norm() / 10


class SlowInFloat(nn.Module):
    """Stands in for a gain from INT8, which a busy machine could hide."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        time.sleep(0.002 * sum(type(layer) is nn.Linear for layer in self.layers))
        return self.layers(x)


class Crashing(Recipe):
    name, settles = "crashing", ("layout",)

    def lines(self, case):
        return "import ctypes\nctypes.string_at(0)"


class Hanging(Crashing):
    name = "hanging"

    def lines(self, case):
        return "import time\ntime.sleep(600)"


def test_tune_leaves_the_sensitive_layer_in_float_and_survives_a_crash(monkeypatch):
    monkeypatch.setattr("benchmark_lib.questions.tune.tune.RECIPES", [Crashing(), TorchInt8(), RECIPES[0]])
    layers, x = fragile(32)
    model, labels = SlowInFloat(layers), layers(x).argmax(1)
    limits = {"size_weight_bytes": 9000, "speed_cpu_p90_ms": 1000}
    decision = bl.tune(model, x[:4], score=lambda m: m(x).argmax(1) == labels, max_drop=0.05, limits=limits, threads=1)
    assert decision.name == "torch int8, 1 layer in float" and "'layers.0'" in decision.code
    assert "SIGSEGV" in decision.reasons["crashing"] and "drops by" in decision.reasons["torch int8"]
    assert "convolutions" in decision.not_tried["channels-last"] and "also used for choosing" in repr(decision)
    assert decision.comparison.speedup(decision.name).low > 1.1
    assert (decision.apply(model)(x).argmax(1) == labels).float().mean() > 0.95 and type(layers[2]) is nn.Linear


class Ballast(Recipe):
    name, settles = "ballast", ("layout",)

    def lines(self, case):
        return "model.ballast = torch.ones(2**25)"


def test_a_limit_on_the_process_is_judged_in_a_worker_of_the_candidates_own(monkeypatch):
    monkeypatch.setattr("benchmark_lib.questions.tune.tune.RECIPES", [Ballast()])
    monkeypatch.setattr("benchmark_lib.questions.tune.trials.Trials.race_s", lambda *_, **__: 0.05)
    decision = bl.tune(nn.Linear(4, 4), torch.ones(1, 4), by="memory_cpu_process_mib", threads=1)
    original, heavy = (result.memory["cpu"].process_mib for result in decision.comparison.results.values())
    assert heavy - original == pytest.approx(128, abs=48) and decision.name == "original"


def test_a_search_ends_in_time_and_says_what_it_did_not_reach(monkeypatch):
    monkeypatch.setattr("benchmark_lib.questions.tune.tune.RECIPES", [Hanging(), *RECIPES[-2:]])
    monkeypatch.setattr("benchmark_lib.questions.tune.search.Search._room_s", lambda self: 2)
    decision = bl.tune(nn.Sequential(nn.Linear(4, 4)), torch.ones(1, 4))
    assert decision.name == "original" and "not ready in the time" in decision.reasons["hanging"]
    assert "no time left" in decision.not_tried["AOTInductor"] and decision.apply(nn.Tanh())(torch.zeros(1)) == 0


def test_tune_from_the_command_line(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("benchmark_lib.questions.tune.tune.RECIPES", [])
    (script := tmp_path / "job.py").write_text("import torch\ndef score(model): return model(torch.ones(3)) > 0")
    command = f"tune torch.nn:ReLU -i 3 --score {script}:score --max-drop 0.01 --markdown --limit {P50}="
    assert main(f"{command}1000".split()) == 0 and "Keep it as it is" in capfd.readouterr().out
    assert main(f"{command}1e-9".split()) == 1 and "Nothing qualifies" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"limits": {"speed_cpu_p99": 1}}, P99),
        ({"max_drop": 0.1}, "`score=`"),
        ({"backend": "compile"}, "chooses `backend` itself"),
        ({"workload": bl.Training()}, "inference and generation"),
        ({}, "SIGSEGV"),
    ],
)
def test_what_cannot_be_tuned_says_why(options, says):
    with pytest.raises((ValueError, TypeError, bl.BenchmarkError), match=says):
        bl.tune(segfault, (), **options)
