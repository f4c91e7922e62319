import io
import itertools
import math
import sys
import weakref
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from helpers import QUICK, all_finite, all_nan, mlp, quick_benchmark
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of

X = torch.ones(3, 16)


def test_all_five_metrics_in_every_form():
    result = bl.benchmark(mlp(), X, name="tiny", devices="cpu", **QUICK)
    assert [metric for metric, _, record in result.records() if all_finite(record)] == [
        "size",
        "compute",
        "speed",
        "memory",
        "energy",
    ]
    flat, frame = result.as_dict(), result.to_dataframe()
    assert (flat["size_num_params"], flat["compute_flops"], flat["speed_cpu_calls"]) == (340, 2 * 3 * 320, 3)
    assert frame.set_index("figure").loc["p50_ms", "value"] == flat["speed_cpu_p50_ms"]
    assert result.environment["threads"] == torch.get_num_threads()
    assert result.environment["torch"] == torch.__version__
    for shown in (repr(result), result._repr_html_()):
        assert all(text in shown for text in ("tiny", "340", "Latency p50", "Peak memory", "Energy per call"))


def test_metrics_that_were_not_asked_for_are_empty():
    result = bl.benchmark(mlp(), X, metrics="size")
    assert (result.compute, result.speed, result.memory, result.energy) == (None, {}, {}, {})


Pair = namedtuple("Pair", "left right")


@dataclass
class Batch:
    features: torch.Tensor


W = torch.ones(16, 2)
SAMPLES = {
    "tuple": (lambda a, b: a @ b, (X, W)),
    "mapping": (lambda *, a, b: a @ b, {"a": X, "b": W}),
    "inputs": (lambda a, *, b: a @ b, bl.Inputs(X, b=W)),
    "list is one argument": (lambda both: both[0] @ both[1], [X, W]),
    "named tuple is one argument": (lambda pair: pair.left @ pair.right, Pair(X, W)),
    "dataclass": (lambda batch: batch.features @ W, Batch(X)),
    "packed sequence": (lambda packed: packed.data @ W, pack_sequence([X[:1]] * 3)),
    "builtin": (torch.matmul, (X, W)),
    "no input": (lambda: X @ W, ()),
}


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("name", SAMPLES)
def test_each_form_of_sample(name, isolate):
    result, warned = quick_benchmark(*SAMPLES[name], metrics=("compute", "speed"), isolate=isolate)
    assert (result.compute.macs, result.speed["cpu"].batch_size, warned) == (96, 1 if name == "no input" else 3, [])


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"metrics": "latency"}, ValueError, "'size', 'compute', 'speed', 'memory', 'energy'"),
        ({"metrics": []}, ValueError, "metrics"),
        ({"devices": "banana"}, ValueError, "'cpu', 'cuda'"),
        ({"devices": "cuda:-1"}, ValueError, "'cuda:N'"),
        ({"devices": [0]}, TypeError, "'cuda:N'"),
        ({"steps": 0}, ValueError, "steps"),
        ({"warmup": -1}, ValueError, "warmup"),
        ({"threads": 1.5}, TypeError, "threads"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"max_time": "2"}, TypeError, "max_time"),
        ({"precision": "int8"}, ValueError, "'bf16', 'fp16'"),
        ({"country": "Atlantis"}, ValueError, "'Atlantis'"),
        ({"workload": "training"}, TypeError, "Inference"),
        ({"isolate": "no"}, TypeError, "isolate"),
    ],
)
def test_a_wrong_argument_raises_with_the_valid_choices(options, error, says):
    with pytest.raises(error, match=says):
        bl.benchmark(mlp(), X, **options)


def test_a_wrong_model_raises():
    for wrong in (mlp().state_dict(), X, nn.Linear):
        with pytest.raises(TypeError, match="`model`"):
            bl.benchmark(wrong, X)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)


@pytest.mark.parametrize("isolate", [True, False])
def test_a_wrong_shape_fails_with_the_models_error_the_line_and_the_shapes(isolate):
    result, warned = quick_benchmark(Wrapper(), torch.ones(3, 7), isolate=isolate)
    assert result.size.status == "ok" and len(warned) == 1
    for record in (result.compute, result.speed["cpu"], result.memory["cpu"], result.energy["cpu"]):
        assert record.status == "failed" and all_nan(record)
        assert all(part in record.reason for part in ("cannot be multiplied", "float32[3, 7]", "return self.net(x)"))
    assert "cannot be multiplied" in repr(result)


def test_an_fx_model_keeps_its_own_error():
    result, _ = quick_benchmark(torch.fx.symbolic_trace(lambda x: x @ x), X, metrics="speed")
    assert "cannot be multiplied" in result.speed["cpu"].reason


def test_strict_raises_with_the_status():
    with pytest.raises(bl.BenchmarkError, match="cannot be multiplied") as raised:
        bl.benchmark(mlp(), torch.ones(7), strict=True)
    assert raised.value.status == "failed"


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(bl.BenchmarkWarning) as caught:
        bl.benchmark(mlp(), X, metrics="speed", devices="cuda:99")
    assert caught[0].filename == __file__


def test_a_lazy_module_is_measured_and_stays_lazy():
    for isolate in (True, False):
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
        result, warned = quick_benchmark(model, X, isolate=isolate)
        assert (result.size.num_params, warned, type(model[0])) == (76, [], nn.LazyLinear)
        assert all(map(nn.parameter.is_lazy, (model[0].weight, model[1].running_mean)))


def test_users_text_stays_text():
    result = bl.benchmark(mlp(), X, metrics="size", name="<script>[bold]\x1b[2J")
    assert "<script>" not in result._repr_html_()
    assert "[bold]" in repr(result) and "\x1b" not in repr(result)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "shown"), [(Terminal, None, 1), (io.StringIO, None, 0), (Terminal, False, 0)]
)
def test_progress_is_shown_only_to_someone_watching(monkeypatch, stream, progress, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)  # a second passes at each look
    bl.benchmark(mlp(), X, metrics="speed", devices="cpu", progress=progress, **QUICK)
    assert (" on cpu (" in sys.stderr.getvalue()) == shown


def test_progress_leaves_no_thread_and_no_start_method(run_script):
    run_script("""
        import multiprocessing, threading
        from benchmark_lib.base.progress import Progress

        with Progress(True) as progress:
            progress.update("timing")
        assert threading.active_count() == 1 and multiprocessing.get_start_method(allow_none=True) is None
    """)


def test_one_timed_call_has_no_interval():
    speed = bl.measure_speed(mlp(), X, steps=1, warmup=0)
    assert speed.p50_ms > 0 and math.isnan(speed.p50_low_ms) and math.isnan(speed.p50_high_ms)


@pytest.mark.parametrize("isolate", [True, False])
def test_a_model_that_changes_its_inputs_containers_always_gets_the_sample(isolate):
    def halves(batch):
        batch["x"] = batch["x"] @ torch.ones(batch["x"].size(1), batch["x"].size(1) // 2)

    result, _ = quick_benchmark(halves, bl.Inputs({"x": X}), isolate=isolate)
    assert result.compute.macs == 3 * 16 * 8 and code_of(result.speed["cpu"].notes[0]) == "sample_put_back"


class Span(tuple):
    def __new__(cls, first, last):
        return super().__new__(cls, (first, last))


def test_odd_objects_in_the_model_or_the_sample():
    model = mlp()
    model.trainer = weakref.proxy(trainer := Batch(X))
    del trainer
    result, warned = quick_benchmark(lambda span: model(span[0]), Span(X, X), isolate=False)
    assert (result.compute.macs, warned) == (960, [])


def test_what_would_be_a_misleading_speed_is_said():
    with pytest.raises(bl.BenchmarkError) as raised:
        bl.measure_speed(lambda: (yield), ())
    assert code_of(raised.value.reason) == "does_no_work"

    assert "`timeout`" in quick_benchmark(mlp(), X, metrics="size", timeout=1, isolate=False)[1][0]
