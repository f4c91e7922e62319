"""A metric or a backend of the user's own works wherever the built-in ones do."""

import json
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, all_nan, mlp, quick_benchmark, segfault, with_warnings

import benchmark_lib as bl
from benchmark_lib.extend import Backend, Metric, Record, figure

X = torch.tensor([[3.0, 4.0]])


@dataclass(frozen=True)
class Norm(Record):
    value: float = figure("Output norm", unit="", better="lower")
    headroom_db: float = figure("Headroom", unit="dB", better="higher")
    where: str = ""


class OutputNorm(Metric):
    name, record = "norm", Norm

    def measure(self, step):
        norm = step.call().norm().item()
        return Norm(norm, np.float32(-norm), step.device.type)


def metric(measure=OutputNorm.measure, **attributes):
    return type("Mine", (OutputNorm,), {"measure": measure, **attributes})()


class Scaled(Backend):
    name = "scaled"

    def __init__(self, factor=1):
        self.factor = factor

    def prepare(self, model, samples, device):
        assert device == torch.device("cpu") and isinstance(samples[0], bl.Inputs)
        return lambda *args: self.factor * model(*args)


def scale(factor):
    return (lambda x: factor * x), X


@pytest.mark.parametrize("isolate", [True, False])
def test_in_a_result_and_its_files(isolate, tmp_path):
    options = {"metrics": [OutputNorm(), "speed"], "devices": ["cpu", "cuda:99"], "isolate": isolate}
    result, warned = quick_benchmark(torch.abs, X, backend=Scaled(2), **options)
    assert result.custom["norm"]["cpu"] == Norm(10, -10, "cpu") and result.speed["cpu"].matches_eager is False
    assert all_nan(result.custom["norm"]["cuda:99"]) and all(
        word in warned[0] for word in ("speed, norm", "unavailable")
    )
    assert result.setup["backend"] == "Scaled(factor=2)" and "-10.0 dB" in repr(result)
    result.save(tmp_path / "a.json"), result.to_csv(tmp_path / "a.csv"), result.to_html(tmp_path / "a.html")
    loaded = bl.load(tmp_path / "a.json")
    assert repr(loaded) == repr(result) and loaded.custom["norm"]["cpu"].where == "cpu"
    assert pd.read_csv(tmp_path / "a.csv").query("metric == 'norm'")["value"].tolist()[:2] == [10, -10]
    with_warnings(loaded.to_github_benchmark, tmp_path / "feed.json")
    assert [
        entry["value"] for entry in json.loads((tmp_path / "feed.json").read_text()) if "norm" in entry["name"]
    ] == [10]


def test_a_metric_of_the_model_alone_has_no_device():
    result = bl.benchmark(torch.abs, X, metrics=metric(on_device=False))
    assert result.as_dict()["norm_value"] == result.custom["norm"].value == 5


def test_in_the_gate_each_figure_has_its_own_direction():
    small, large = (bl.benchmark(*scale(factor), metrics=OutputNorm(), devices="cpu") for factor in (1, 2))
    bl.check(small, {"norm_cpu_value": 5, "norm_cpu_headroom_db": -5}, baseline=large)
    with pytest.raises(
        AssertionError, match=r"\n- norm_cpu_headroom_db .*\n- norm_cpu_value .*\n- norm_cpu_headroom_db .*$"
    ):
        bl.check(large, {"norm_cpu_headroom_db": -5}, baseline=small)


def test_in_a_comparison():
    candidates = {"plain": torch.abs, "halved": bl.Candidate(torch.abs, backend=Scaled(0.5))}
    found = bl.compare(candidates, X, metrics=["speed", OutputNorm()], score=lambda model: model(X).sum(), **QUICK)
    frame = found.to_dataframe()
    assert (frame["norm_cpu_value"].tolist(), frame["score"].tolist()) == ([5, 2.5], [7, 3.5])
    assert found.pareto("norm_cpu_headroom_db") == ["halved"] and "Output norm" in repr(found)
    assert found.plot("pareto", ["score", "norm_cpu_headroom_db"]).axes[0].get_ylabel() == "Headroom on cpu"


def test_in_a_sweep_whose_store_knows_the_metrics_code(tmp_path):
    def run(measured):
        return bl.sweep(scale, {"factor": [2, 1]}, metrics=measured, devices="cpu", store=tmp_path / "store.jsonl")

    first, again = run(OutputNorm()), run(OutputNorm())
    assert repr(first) == repr(again) == repr(bl.load(tmp_path / "store.jsonl")) and "Headroom" in repr(first)
    assert again.best("norm_cpu_headroom_db").point == {"factor": 1} and again.plot().axes
    with pytest.raises(ValueError, match="store.jsonl"):
        run(metric(lambda self, step: Norm(1)))


def test_in_compare_backends_and_in_training():
    x = torch.ones(2, 16)
    found = bl.compare_backends(mlp(), x, backends=[Scaled()], precisions=[None], **QUICK)
    assert list(found.results) == ["eager", "Scaled(factor=1)"] and found.agreement["Scaled(factor=1)"].agrees
    assert bl.measure_speed(mlp(), x, backend=Scaled(), workload=bl.Training(), **QUICK).matches_eager


@pytest.mark.parametrize(
    ("measure", "status", "says"),
    [
        (lambda self, step: 3.0, "failed", "Mine.measure"),
        (lambda self, step: Norm(step.call().norm()), "failed", "`value`"),
        (lambda self, step: Norm(1, 1, step.call()), "failed", "`where`"),
        (lambda self, step: 1 / 0, "failed", "ZeroDivisionError"),
        (segfault, "crashed", "SIGSEGV"),
    ],
)
def test_a_metric_that_goes_wrong_costs_only_its_own_record(measure, status, says):
    result, _ = quick_benchmark(torch.abs, X, metrics=[metric(measure, name="bad"), OutputNorm(), "speed"])
    bad = result.custom["bad"]["cpu"]
    assert (bad.status, says in bad.reason, math.isnan(bad.value)) == (status, True, True)
    assert (result.custom["norm"]["cpu"].value, result.speed["cpu"].status) == (5, "ok")


def backend(prepare=Scaled.prepare, **attributes):
    return type("Mine", (Scaled,), {"prepare": prepare, **attributes})()


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"metrics": metric(name="speed")}, ValueError, "'speed'"),
        ({"metrics": [OutputNorm(), OutputNorm()]}, ValueError, "'norm'"),
        ({"metrics": metric(name="my norm")}, ValueError, "name"),
        ({"metrics": metric(record=dict)}, TypeError, "Record"),
        ({"metrics": OutputNorm}, TypeError, "instance"),
        ({"backend": backend(name="compile")}, ValueError, "'compile'"),
        ({"backend": backend(name=None)}, TypeError, "name"),
        ({"backend": Scaled}, TypeError, "instance"),
        ({"backend": backend(lambda *_: None), "strict": True}, bl.BenchmarkError, "prepare"),
    ],
)
def test_a_mistake_gets_a_clear_error(options, error, says):
    with pytest.raises(error, match=says):
        bl.benchmark(torch.abs, X, **{"metrics": "speed", "devices": "cpu", **options})


@pytest.mark.parametrize("isolate", [True, False])
def test_a_backend_that_converts_the_model_in_place_is_checked_against_the_original(isolate):
    def cut(self, model, samples, device):
        model[0] = torch.nn.Identity()
        return model

    result, _ = quick_benchmark(mlp(), torch.ones(2, 16), backend=backend(cut), isolate=isolate)
    assert (result.speed["cpu"].matches_eager, result.compute.macs) == (False, 640)
