"""Whole searches."""

import time

import pytest
import torch
from helpers import mlp, segfault
from torch import nn
from tunable import fragile

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.cli.commands import main
from benchmark_lib.questions.tune.techniques import ChannelsLast, Compiled, Export, Half, TorchInt8
from benchmark_lib.runtimes import exported

P50 = "speed_cpu_p50_ms"


def try_only(monkeypatch, *techniques, race_s=None):
    monkeypatch.setattr("benchmark_lib.questions.tune.tune.TECHNIQUES", techniques)
    if race_s:
        monkeypatch.setattr("benchmark_lib.questions.tune.trials.Trials.race_s", lambda *_, **__: race_s)


class Converted(nn.Module):
    """It calls `in_bf16` once it has been converted, and is slow for each layer in float, whatever the machine."""

    def __init__(self, layers, in_bf16=lambda model: None):
        super().__init__()
        self.layers = layers
        self.in_bf16 = in_bf16

    def forward(self, x):
        if any(weight.dtype == torch.bfloat16 for weight in self.parameters()):
            self.in_bf16(self)
        time.sleep(0.002 * sum(type(layer) is nn.Linear for layer in self.layers))
        return self.layers(x)


def one_layer(in_bf16):
    return Converted(nn.Sequential(nn.Linear(4, 4)), in_bf16)


def test_tune_leaves_the_sensitive_layer_in_float_and_survives_a_crash(monkeypatch):
    try_only(monkeypatch, Half("bf16"), TorchInt8(), ChannelsLast())
    layers, x = fragile(32)
    model, labels = Converted(layers, segfault), layers(x).argmax(1)
    limits = {"size_weight_bytes": 9000, "speed_cpu_p90_ms": 1000}
    decision = bl.tune(model, x[:4], score=lambda m: m(x).argmax(1) == labels, max_drop=0.05, limits=limits, threads=1)
    found = decision.comparison
    assert decision.name == "torch int8, 1 layer in float" and decision.recipe.float_layers == ("layers.0",)
    assert found.results["bf16"].speed["cpu"].status == "crashed" and "SIGSEGV" in decision.reasons["bf16"]
    assert found.scores["torch int8"].drop > 0.05 and list(decision.not_tried) == ["channels-last"]
    assert list(map(code_of, decision.notes)) == ["timed_again", "score_chose"] and "'layers.0'" in decision.code
    assert found.speedup(decision.name).low > 1.1 and found.results[decision.name].speed["cpu"].calls == 29
    assert (decision.apply(model)(x).argmax(1) == labels).float().mean() > 0.95 and type(layers[2]) is nn.Linear


def test_a_clear_loser_is_not_scored(monkeypatch):
    try_only(monkeypatch, Half("bf16"), race_s=0.05)
    model, x = one_layer(lambda model: time.sleep(0.05)), torch.ones(1, 4)
    decision = bl.tune(model, x, score=lambda model: model(x).sum(), threads=1, isolate=False)
    score = decision.comparison.scores["bf16"]
    assert (decision.name, score.status, code_of(score.reason)) == ("original", "skipped", "not_needed")
    assert code_of(decision.comparison.agreement["bf16"].reason) == "dropped"


def test_a_limit_on_the_process_is_judged_in_a_worker_of_the_candidates_own(monkeypatch):
    def take_ballast(model):
        if not hasattr(model, "ballast"):
            model.ballast = torch.ones(2**25)

    try_only(monkeypatch, Half("bf16"), race_s=0.05)
    decision = bl.tune(one_layer(take_ballast), torch.ones(1, 4), by="memory_cpu_process_mib", threads=1)
    original, heavy = (result.memory["cpu"].process_mib for result in decision.comparison.results.values())
    assert heavy - original == pytest.approx(128, abs=48) and decision.name == "original"


def test_a_runtime_that_hides_its_memory_is_not_held_to_a_limit_on_it(monkeypatch):
    pytest.importorskip("onnxruntime")
    try_only(monkeypatch, Export(bl.OnnxRuntime))
    decision = bl.tune(mlp(), torch.ones(2, 16), limits={"memory_cpu_peak_mib": 9}, threads=1, isolate=False)
    assert (decision.name, code_of(decision.not_tried["ONNX Runtime"])) == ("original", "hidden_memory")


def test_an_int8_export_is_held_to_a_limit_on_size(monkeypatch):
    pytest.importorskip("onnxruntime")
    try_only(monkeypatch, Export(bl.OnnxRuntime, quantize="int8"), race_s=0.05)
    decision = bl.tune(mlp(64), torch.ones(2, 64), limits={"size_weight_bytes": 6000}, threads=1, isolate=False)
    assert decision.name == "ONNX Runtime int8"
    assert decision.comparison.results[decision.name].size.bytes_by_dtype["int8"] >= 64 * 68


def test_a_search_exports_once_for_all_its_onnx_variants(monkeypatch):
    pytest.importorskip("onnxruntime")
    exports = []
    export = exported.export
    monkeypatch.setattr(exported, "export", lambda *args: exports.append(args) or export(*args))
    options = [{"quantize": "static_int8"}, {"quantize": "int8"}, {}]
    try_only(monkeypatch, *(Export(bl.OnnxRuntime, **own) for own in options), race_s=0.05)
    samples = bl.Samples(list(torch.randn(4, 2, 64)))
    decision = bl.tune(mlp(64), samples, by="size_weight_bytes", threads=1, isolate=False)
    assert len(exports) == 1 and len(decision.comparison.results) >= 4
    assert all(result.speed["cpu"].status == "ok" for result in decision.comparison.results.values())


def test_a_search_gives_up_the_score_of_a_hopeless_variant(monkeypatch):
    class Flipping(nn.Linear):
        def forward(self, x):
            is_converted = self.weight.dtype == torch.bfloat16
            is_timed = x.item() == 1
            time.sleep(0.03 if is_timed and not is_converted else 0.001)  # a gain that a busy machine still shows
            return -x if is_converted else x

    try_only(monkeypatch, Half("bf16"), race_s=1)
    monkeypatch.setattr("benchmark_lib.questions.tune.trials._is_worth_previewing", lambda *_: True)
    x = torch.ones(1, 1)
    decision = bl.tune(
        Flipping(1, 1), x, score=lambda m: [m(x + n) > 0 for n in range(160)], max_drop=0.05, threads=1, isolate=False
    )
    score = decision.comparison.scores["bf16"]
    assert (decision.name, score.status, code_of(decision.reasons["bf16"])) == ("original", "skipped", "hopeless")
    assert decision.to_markdown() and type(decision.comparison.scores["original"]) is type(score)


def test_a_search_ends_in_time_and_says_what_it_did_not_reach(monkeypatch):
    try_only(monkeypatch, Half("bf16"), Compiled())
    monkeypatch.setattr("benchmark_lib.questions.tune.search.Search.room_s", lambda self: 2)
    decision = bl.tune(one_layer(lambda model: time.sleep(600)), torch.ones(1, 4))
    hung = decision.comparison.results["bf16"].speed["cpu"]
    assert (decision.name, hung.status, code_of(hung.reason)) == ("original", "timeout", "out_of_time")
    assert "`max_time`" in decision.summary
    assert code_of(decision.not_tried["compile"]) == "no_time" and decision.apply(nn.Tanh())(torch.zeros(1)) == 0


def test_a_score_that_hangs_is_stopped_and_the_decision_says_that_time_ran_out():
    decision = bl.tune(mlp(), torch.ones(2, 16), score=lambda model: time.sleep(600), max_drop=0.1, max_time=1)
    assert code_of(decision.comparison.scores["original"].reason) == "out_of_time"
    assert decision.name == "original" and "`max_time`" in decision.summary and decision.to_markdown()


def test_a_score_that_runs_in_place_is_stopped_at_its_next_call():
    def endless(model):
        while True:
            model(torch.ones(2, 16))

    decision = bl.tune(mlp(), torch.ones(2, 16), score=endless, max_time=1, isolate=False)
    assert code_of(decision.comparison.scores["original"].reason) == "out_of_time"


def test_tune_from_the_command_line(tmp_path, capfd, monkeypatch):
    try_only(monkeypatch)
    (script := tmp_path / "job.py").write_text("import torch\ndef score(model): return model(torch.ones(3)) > 0")
    command = f"tune torch.nn:ReLU -i 3 --score {script}:score --max-drop 0.01 --markdown --limit {P50}="
    assert main(f"{command}1000".split()) == 0 and "Chosen." in capfd.readouterr().out
    assert main(f"{command}1e-9".split()) == 1 and "Chosen." not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"limits": {"speed_cpu_p99": 1}}, "speed_cpu_p99_ms"),
        ({"max_drop": 0.1}, "`score=`"),
        ({"backend": "compile"}, "`backend`"),
        ({"workload": bl.Training()}, "`tune`"),
        ({}, "SIGSEGV"),
    ],
)
def test_what_cannot_be_tuned_says_why(options, says):
    with pytest.raises((ValueError, TypeError, bl.BenchmarkError), match=says):
        bl.tune(segfault, (), **options)
