"""How a runtime is set up and called, and the size that stands beside its latency."""

import gc
import math
import os

import pytest
import torch
from helpers import QUICK, mlp, quick_benchmark
from onnx_files import product
from torch import nn

import benchmark_lib as bl
from benchmark_lib.extend import Backend
from benchmark_lib.model.model_file import open_model_file
from benchmark_lib.runtimes.catalog import BACKENDS
from benchmark_lib.runtimes.onnx import bind_on_device
from benchmark_lib.runtimes.onnx_session import OnnxLoader, import_onnxruntime

pytest.importorskip("onnxruntime")
CPU = torch.device("cpu")
X = torch.ones(2, 64)


def test_each_call_on_a_binding_keeps_its_own_outputs(tmp_path):
    session = OnnxLoader(str(product(tmp_path / "net.onnx"))).session
    bindings = []
    make_binding = session.io_binding
    session.io_binding = lambda: bindings.append(make_binding()) or bindings[-1]
    x = X.clone()
    call = bind_on_device(session, {"x": x}, CPU)
    first = call()
    x *= 2
    second = call()
    assert [len(binding.get_outputs()) for binding in bindings] == [1, 1]  # none was cleared under its outputs
    del bindings[:], call
    gc.collect()
    assert [next(iter(outputs)).unique().item() for outputs in (first, second)] == [64, 128]


@pytest.mark.gpu
def test_outputs_on_a_card_outlive_later_calls(tmp_path):
    if "CUDAExecutionProvider" not in import_onnxruntime().get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    card = torch.device("cuda:0")
    session = OnnxLoader(str(product(tmp_path / "net.onnx")), "CUDAExecutionProvider").session
    x = X.to(card)
    call = bind_on_device(session, {"x": x}, card)
    outputs = [call(), x.mul_(2), call()][::2]
    del call
    gc.collect()
    assert [(y.device, y.unique().item()) for (y,) in outputs] == [(card, 64), (card, 128)]


class Recurrence(nn.Linear):
    def forward(self, x):
        state = x[0]
        for row in range(1, len(x)):
            state = super().forward(state) + x[row]
        return state


def test_an_export_that_fixes_a_varying_size_is_refused():
    samples = bl.Samples([torch.ones(2, 4), torch.ones(3, 4)])
    with pytest.raises(bl.UnsupportedDeviceError, match="input_0"):
        bl.measure_speed(Recurrence(4, 4), samples, backend="onnxruntime", isolate=False)


def test_a_file_that_fails_on_a_later_sample_names_that_one(tmp_path):
    samples = bl.Samples([X, torch.ones(2, 63)])
    with pytest.raises(bl.BenchmarkError, match=r"fails on \(float32\[2, 63\]\)"):
        bl.measure_speed(product(tmp_path / "net.onnx"), samples, isolate=False)


@pytest.mark.parametrize("threads", [None, 3])
def test_a_session_has_the_runtimes_own_settings_and_the_threads_that_were_asked_for(threads, tmp_path, monkeypatch):
    sessions = []
    runtime = import_onnxruntime()

    class Remembered(runtime.InferenceSession):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            sessions.append(self)

    monkeypatch.setattr(runtime, "InferenceSession", Remembered)
    speed = bl.measure_speed(product(tmp_path / "net.onnx"), X, threads=threads, max_time=0.5, isolate=False)
    options = sessions[-1].get_session_options()
    assert options.intra_op_num_threads == (threads or 0)
    assert math.isnan(speed.yardstick_ms)  # no torch op ran between its calls
    with pytest.raises(RuntimeError):  # there is no such entry
        options.get_session_config_entry("session.force_spinning_stop")


def test_the_size_beside_an_int8_latency_is_the_int8_files(tmp_path):
    source = product(tmp_path / "float.onnx")
    int8 = bl.OnnxRuntime(quantize="int8", keep=tmp_path / "int8.onnx")
    result, _ = quick_benchmark(source, X, backend=int8, metrics=("size", "speed", "memory"), isolate=False)
    assert (result.size.num_params, result.size.weight_bytes) == (4096, 4096 + 64 * (4 + 1))  # a step and a zero each
    assert result.memory["cpu"].weights_mib * 2**20 == result.size.weight_bytes
    assert result.size.disk_bytes == os.path.getsize(int8.keep)
    with pytest.raises(bl.BenchmarkError, match="needs a sample"):
        bl.measure_size(source, backend=int8, isolate=False)


def test_a_comparison_chooses_by_the_size_that_runs_and_exports_once(monkeypatch):
    exports = []
    export = torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *args, **kwargs: exports.append(1) or export(*args, **kwargs))
    candidates = {"float": mlp(64), "int8": bl.Candidate(mlp(64), backend=bl.OnnxRuntime(quantize="int8"))}
    found = bl.compare(candidates, X, metrics=("size", "speed"), devices="cpu", isolate=False, **QUICK)
    assert found.results["int8"].size.num_params == found.results["float"].size.num_params and len(exports) == 1
    assert found.choose({"size_disk_bytes": 12_000}).name == found.choose(by="size_weight_bytes").name == "int8"


class Halved(Backend):
    name = "halved"

    def prepare(self, model, samples, device):
        model.bfloat16()
        return lambda x: model(x.bfloat16())


class Hidden(Backend):
    name, rounds_to = "hidden", "int8"

    def prepare(self, model, samples, device):
        return torch.neg


def test_a_users_backend_shows_the_weights_that_it_made_or_none():
    halved, _ = quick_benchmark(mlp(64), X, backend=Halved(), metrics=("size", "memory"), isolate=False)
    assert halved.size.weight_bytes == halved.memory["cpu"].weights_mib * 2**20 == 2 * 4420
    hidden = bl.benchmark(mlp(64), X, backend=Hidden(), metrics="size", isolate=False).size
    assert math.isnan(hidden.weight_bytes) and "does not show" in hidden.reason


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_a_file_takes_arrays_by_position_and_by_name(name, tmp_path):
    pytest.importorskip(name)
    file, _ = open_model_file(product(tmp_path / "net.onnx"))
    artifact = BACKENDS[name]().prepare(file, [bl.Inputs(X.numpy())], CPU)
    assert artifact(x=2 * X.numpy()).unique().item() == 128


def test_the_first_file_in_a_process_is_not_charged_for_starting_its_runtime(tmp_path):
    candidates = {name: product(tmp_path / f"{name}.onnx") for name in ("first", "second")}
    found = bl.compare(candidates, X, metrics=("speed", "memory"), devices="cpu", threads=1, **QUICK)
    assert found.results["first"].memory["cpu"].process_peak_growth_mib < 3
