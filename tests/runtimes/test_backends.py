import contextlib
import math
import os
import sys
import tempfile
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import QUICK, mlp, quick_benchmark, with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.devices.device import Device
from benchmark_lib.runtimes import backend as base
from benchmark_lib.runtimes import onnx
from benchmark_lib.runtimes.backend import Target
from benchmark_lib.runtimes.file_backend import with_statuses

X = torch.linspace(-1, 1, 64).view(4, 16)


def speed(model, sample=X, **options):
    return bl.measure_speed(model, sample, **{**QUICK, **options})


def test_inductor():
    result = bl.benchmark(mlp(), X, devices="cpu", backend="compile", **QUICK)
    record = result.speed["cpu"]
    assert record.matches_eager is True and record.prepare_ms > record.first_call_ms
    assert result.compute.macs == 4 * 320 and result.memory["cpu"].activations_mib > 0 and "Preparation" in repr(result)


def off_by_one(graph, example_inputs):
    return lambda *args: [output + 1 for output in graph(*args)]


def test_a_registered_backend_that_is_wrong_is_flagged_beside_its_speed():
    torch._dynamo.register_backend(off_by_one, name="test_off_by_one")
    result = bl.benchmark(
        mlp(), X, metrics="speed", devices="cpu", backend=bl.Compile(backend="test_off_by_one"), **QUICK
    )
    assert result.speed["cpu"].matches_eager is False and "(WRONG OUTPUT)" in repr(result)


class CountsItsCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen = [*self.seen, None]
        return x.sin()


def codes(record):
    return {note.code for note in record.notes}


def test_graph_breaks_and_recompilation_are_noted():
    backend = bl.Compile(backend="eager")
    assert "graph_breaks" in codes(speed(lambda x: (print(end=""), x.sin())[1].cos(), backend=backend, isolate=False))
    assert "recompiled" in codes(speed(CountsItsCalls(), backend=backend, warmup=0))
    assert not {"graph_breaks", "recompiled"} & codes(
        speed(mlp(), backend=bl.Compile(backend="aot_eager"), isolate=False)
    )


def test_the_check_allows_for_edited_inputs_and_random_outputs():
    backend = bl.Compile(backend="eager")
    assert speed(lambda x: x.mul_(0.5) + 1, backend=backend, isolate=False).matches_eager is True
    random = speed(torch.rand_like, backend=backend, isolate=False)
    assert random.matches_eager is None and "unchecked" in codes(random)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_precision_autocasts_and_is_checked(precision, dtype):
    model = mlp()
    assert speed(model, precision=precision).matches_eager is True
    assert speed(lambda x: torch.tensor(model(x).dtype == dtype), precision=precision).matches_eager is False
    assert speed(mlp().to(dtype), precision=precision).matches_eager is None  # it runs under autocast alone


@pytest.mark.parametrize(("shift", "matches"), [(0, True), (1, False)])
def test_a_sample_with_an_empty_answer_does_not_end_the_check(shift, matches):
    class Shifted(base.Backend):
        name = "shifted"

        def prepare(self, model, samples, device):
            return lambda x: model(x) + shift

    samples = bl.Samples([-torch.ones(2), torch.ones(3)])
    assert speed(lambda x: x[x > 0], samples, backend=Shifted(), isolate=False).matches_eager is matches


def test_wrong_backend_options_raise_at_once():
    for wrong in (
        lambda: bl.Compile(backend="nope"),
        lambda: bl.OnnxRuntime("GPU"),
        lambda: speed(mlp(), backend="trt"),
    ):
        with pytest.raises(ValueError, match="Choose from"):
            wrong()


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, *, extra):
        return {"scores": self.net(x * extra["mask"]), "parts": (x.sum(), x.argmax(1))}


def test_onnxruntime():
    pytest.importorskip("onnxruntime")
    sample = bl.Inputs(X, extra={"mask": torch.ones(16), "unused": torch.ones(2)})
    candidates = {"eager": (model := Nested()), "onnx": bl.Candidate(model, backend="onnxruntime")}
    comparison = bl.compare(candidates, sample, devices="cpu", metrics=("speed", "memory"), **QUICK)
    result = comparison.results["onnx"]
    assert comparison.agreement["onnx"].agrees and result.speed["cpu"].matches_eager
    memory = result.memory["cpu"]
    assert math.isnan(memory.peak_mib) and math.isnan(memory.activations_mib) and memory.reason.code == "hidden_memory"
    assert math.isnan(memory.process_mib) and memory.process_peak_growth_mib >= 0 and model.training


def test_what_onnxruntime_cannot_do():
    pytest.importorskip("onnxruntime")
    for model, options in [
        (lambda x: x if x.sum() > 0 else -x, {"backend": "onnxruntime"}),
        (lambda x: x.bfloat16(), {"backend": "onnxruntime"}),
        (mlp(), {"backend": "onnxruntime", "precision": "bf16"}),
        (mlp(), {"backend": "onnxruntime", "workload": bl.Training()}),
        (mlp(), {"backend": bl.OnnxRuntime("CUDAExecutionProvider")}),
    ]:
        with pytest.raises(bl.UnsupportedDeviceError, match="ONNX|onnx|CUDAExecutionProvider"):
            speed(model, isolate=False, **options)


@pytest.mark.parametrize(("tf32", "options"), [({"conv", "rnn"}, {}), (set(), {"use_tf32": 0})])
def test_a_provider_that_falls_back_is_refused_and_tf32_is_off_only_if_all_of_torchs_is(tf32, options, monkeypatch):
    runtime = mock.Mock()
    runtime.InferenceSession.return_value.get_providers.return_value = ["CPUExecutionProvider"]
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    monkeypatch.setattr(onnx, "tf32_kinds", lambda device: tf32)
    with pytest.raises(bl.BenchmarkError, match="CPUExecutionProvider") as raised, with_statuses():
        bl.OnnxRuntime().loader(Target(torch.device("cuda:1")))("model.onnx")
    assert raised.value.status == "unavailable"
    providers = runtime.InferenceSession.call_args.kwargs["providers"]
    assert providers == [("CUDAExecutionProvider", {"device_id": 1, **options})]


def test_a_missing_extra_is_unavailable(monkeypatch):
    monkeypatch.setattr(base, "find_spec", lambda name: None)
    result, _ = quick_benchmark(mlp(), X, backend="onnxruntime")
    assert (result.speed["cpu"].status, result.compute.status) == ("unavailable", "ok")


@pytest.fixture
def capture(monkeypatch):
    """A stand-in for torch's capture, which ends by calling `capture.ends`."""
    fake = SimpleNamespace(graph=mock.Mock(), ends=lambda: None)

    @contextlib.contextmanager
    def capturing(graph, stream):
        yield
        fake.ends()

    for name, value in {"CUDAGraph": lambda: fake.graph, "Stream": object, "stream": contextlib.nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    return fake


def prepare_graph():
    return bl.CudaGraph().prepare(torch.neg, [bl.Inputs(X)], torch.device("cpu"))


def test_a_replay_reads_its_inputs_through_buffers_of_its_own(capture):
    buffers, seen, before = [], [], X.clone()
    prepared = bl.CudaGraph().prepare(lambda x: buffers.append(x) or -x, [bl.Inputs(X)], torch.device("cpu"))
    capture.graph.replay.side_effect = lambda: seen.append(buffers[-1].clone())
    assert torch.equal(prepared(X), -X) and prepared.hidden_memory
    prepared(X + 1)
    assert [torch.equal(*pair) for pair in zip([*seen, X], (before, before + 1, before), strict=True)] == [True] * 3
    with pytest.raises(bl.UnsupportedDeviceError, match="shapes that it was captured with"):
        prepared(X[:1, :1])


def test_an_empty_graph_is_unsupported_even_if_the_warning_is_filtered(capture):
    text = "The CUDA Graph is empty. This usually means that the graph was attempted to be captured on wrong device"
    capture.ends = lambda: warnings.warn(text, stacklevel=1)
    with warnings.catch_warnings(), pytest.raises(bl.UnsupportedDeviceError, match="graph is empty"):
        warnings.simplefilter("ignore")
        prepare_graph()


def test_a_model_that_cannot_be_captured_gets_a_reason(capture):
    capture.ends = mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing\nand more"))
    with pytest.raises(bl.UnsupportedDeviceError, match="not permitted when stream is capturing. A captured"):
        prepare_graph()


def test_compare_backends_never_recommends_a_wrong_answer():
    class Slow(nn.Module):
        def forward(self, x):
            for _ in range(200):
                x = x.sin()
            return x

    def skips_the_work(graph, example_inputs):
        return lambda x: [x]

    backends = [bl.Compile(backend=skips_the_work), "cuda_graph"]
    comparison, warned = with_warnings(bl.compare_backends, Slow(), X, backends=backends, precisions=[None], **QUICK)
    assert list(comparison.results) == ["eager", "Compile(backend='skips_the_work')", "cuda_graph"] and len(warned) == 1
    assert comparison.fastest() == "eager" and "same outputs: eager." in repr(comparison)


@pytest.mark.parametrize("backend", [bl.Compile(backend="aot_eager"), bl.OnnxRuntime(), bl.OpenVino()], ids=str)
def test_the_recommended_code_runs(backend, tmp_path, monkeypatch):
    from benchmark_lib.options import Setup
    from benchmark_lib.questions.compare.compare_backends import _recommend

    pytest.importorskip("onnxruntime")
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    scope = {"torch": torch, "model": mlp(), "args": (X,), "kwargs": {}}
    exec(_recommend("it", Setup(backend=backend), Device.parse("cpu")), scope)
    output = scope["output"] if torch.is_tensor(scope["output"]) else torch.as_tensor(scope["output"][0])
    torch.testing.assert_close(output, mlp()(X))
    assert os.listdir(project) == []


def test_compiled_steps_share_no_cache_with_each_other_or_with_the_user():
    shapes = []

    def notes_the_shape(graph, example_inputs):
        shapes.append([x.shape[0] for x in example_inputs if torch.is_tensor(x) and not x.requires_grad])
        return graph

    for rows in range(2, 12):  # more than dynamo's limit for one function
        speed(mlp(), torch.ones(rows, 16), backend=bl.Compile(backend=notes_the_shape), isolate=False)
    torch.compile(mlp(), backend=notes_the_shape)(torch.ones(20, 16))
    assert [str(shape) for shape in shapes[:10]] == [f"[{rows}]" for rows in range(2, 12)] and len(shapes) == 11


def test_a_fallback_to_eager_is_named():
    def refuses_linear(graph, example_inputs):
        assert not any("linear" in str(node.target) for node in graph.graph.nodes)
        return graph.forward

    too_often = speed(CountsItsCalls(), backend=bl.Compile(backend="eager", dynamic=False), warmup=20)
    with torch._dynamo.config.patch(suppress_errors=True):
        partly = speed(nn.Sequential(nn.Tanh(), Scale(), mlp()), backend=bl.Compile(backend=refuses_linear))
    by_the_user = speed(torch.compile(CountsItsCalls(), backend="eager", dynamic=False), warmup=20)
    assert all("partly_eager" in codes(found) for found in (too_often, partly, by_the_user))


class Scale(nn.Module):
    def forward(self, x):
        return 2 * x


def test_onnx_runtime_names_its_version_and_refuses_an_opset_that_it_cannot_give():
    runtime = pytest.importorskip("onnxruntime")
    result, warned = quick_benchmark(
        nn.LayerNorm(16), X, metrics="speed", backend=bl.OnnxRuntime(opset=7), isolate=False
    )
    assert "opset 7" in warned[0] and result.environment["version.onnxruntime"] == runtime.__version__


def test_a_backend_that_did_not_run_has_no_score_and_one_that_was_not_called_says_so():
    options = {
        "backends": ["cuda_graph", bl.Compile(backend="eager")],
        "precisions": [None],
        "metrics": "speed",
        **QUICK,
    }
    found, _ = with_warnings(bl.compare_backends, mlp(), X, score=lambda model: model.training + 1, **options)
    assert [score.status for score in found.scores.values()] == ["ok", "unsupported", "ok"]
    assert codes(list(found.scores.values())[-1]) == {"unused_backend"}
