"""Static INT8, bf16 and free dimensions, as ordinary backends."""

from collections import Counter

import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.runtimes.calibration import calibrate
from benchmark_lib.runtimes.exported import ByName
from benchmark_lib.runtimes.exporting import ExportError
from benchmark_lib.runtimes.int8_graph import Graph
from benchmark_lib.runtimes.onnx_export import write_onnx
from benchmark_lib.runtimes.onnx_session import OnnxLoader
from benchmark_lib.runtimes.openvino import OpenVinoLoader, import_openvino
from benchmark_lib.runtimes.precision_ran import onnxruntime_precisions, openvino_precisions
from benchmark_lib.runtimes.static_int8 import to_static_int8

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
QUICK = {"steps": 1, "warmup": 0, "isolate": False, "devices": "cpu", "threads": 1}
CPU = torch.device("cpu")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.first = nn.Conv2d(16, 16, 3, padding=1, bias=False)
        self.grouped = nn.Conv2d(16, 16, 3, padding=1, groups=4)
        self.head = nn.Linear(16, 8)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.grouped(self.first(x).relu())).relu()
        return self.head(x.mean((2, 3)))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A model, its images, its float file and its calibration."""
    torch.manual_seed(0)
    model = Residual().eval().requires_grad_(False)
    images = torch.rand(17, 2, 3, 8, 8) + 1
    source = tmp_path_factory.mktemp("float") / "model.onnx"
    write_onnx(ByName(model, ["x"]), {"x": images[0]}, None, str(source))
    return model, images, source, calibrate(Graph(onnx.load(source)), [{"x": x.numpy()} for x in images[:-1]])


def error_of(path, model, x, loader=OnnxLoader):
    (found,) = loader(str(path)).bind({"x": x.numpy()})()
    return float((torch.as_tensor(found) - model(x)).norm() / model(x).norm())


@pytest.mark.parametrize("float_layers", [(), ("first",), ("stem", "head")])
def test_both_runtimes_run_in_float_just_the_layers_that_were_left_so(study, float_layers, tmp_path):
    pytest.importorskip("openvino")
    model, images, source, calibration = study
    path = tmp_path / "int8.onnx"
    to_static_int8(str(source), str(path), calibration, float_layers)
    rounded = 4 - len(float_layers)
    assert onnxruntime_precisions(path) == Counter(int8=rounded, float=len(float_layers))
    assert openvino_precisions(OpenVinoLoader(str(path)).compiled) == Counter(int8=rounded, float32=len(float_layers))
    assert all(0 < error_of(path, model, images[-1], loader) < 0.01 for loader in (OnnxLoader, OpenVinoLoader))


def test_correcting_the_biases_removes_most_of_the_mean_error(study, tmp_path, monkeypatch):
    model, images, source, calibration = study
    to_static_int8(str(source), str(tmp_path / "corrected.onnx"), calibration)
    monkeypatch.setattr("benchmark_lib.runtimes.static_int8.correct_bias", lambda *_: None)
    to_static_int8(str(source), str(tmp_path / "plain.onnx"), calibration)

    def mean_error(name):
        loader = OnnxLoader(str(tmp_path / f"{name}.onnx"))
        errors = [torch.as_tensor(loader.bind({"x": x.numpy()})()[0]) - model(x) for x in images]
        return torch.cat(errors).mean(0).norm()

    assert mean_error("corrected") < mean_error("plain") / 2


def test_a_calibration_is_refused_for_other_weights(study, tmp_path):
    *_, source, calibration = study
    other = onnx.load(source)
    weight = next(tensor for tensor in other.graph.initializer if tensor.name.endswith("first.weight"))
    weight.raw_data = weight.raw_data[4:] + weight.raw_data[:4]
    onnx.save(other, tmp_path / "other.onnx")
    with pytest.raises(ExportError):
        to_static_int8(str(tmp_path / "other.onnx"), str(tmp_path / "int8.onnx"), calibration)


@pytest.mark.parametrize(("kind", "name"), [(bl.OnnxRuntime, "int8.onnx"), (bl.OpenVino, "int8.xml")])
def test_the_backend_keeps_the_file_that_it_measured_and_gives_its_size(study, kind, name, tmp_path):
    pytest.importorskip(kind.name)
    model, images, *_ = study
    backend = kind(quantize="static_int8", keep=tmp_path / name)
    result = bl.benchmark(model, bl.Samples(list(images)), metrics=("size", "speed"), backend=backend, **QUICK)
    speed = result.speed["cpu"]
    parameters = sum(weight.numel() for weight in model.parameters())
    assert speed.matches_eager and "precision_ran" in map(code_of, speed.notes)
    assert result.size.num_params == pytest.approx(parameters, rel=0.03) and result.size.weight_bytes < 2 * parameters
    assert result.size.disk_bytes == pytest.approx(sum(path.stat().st_size for path in tmp_path.iterdir()), abs=200)


def test_a_file_from_elsewhere_is_quantized_and_one_sample_is_said_to_be_too_few(study):
    _, images, source, _ = study
    result = bl.benchmark(
        source, images[0], metrics=("size", "speed"), backend=bl.OnnxRuntime(quantize="static_int8"), **QUICK
    )
    assert result.size.bytes_by_dtype["int8"] > 2000 and "uncalibrated" in map(code_of, result.speed["cpu"].notes)


def test_a_score_in_another_batch_size_is_not_calibrated_on():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8))
    far = 100 * torch.ones(5, 8)
    backend = bl.OnnxRuntime(quantize="static_int8")
    found = bl.compare(
        {"float": model, "int8": bl.Candidate(model, backend=backend)},
        bl.Samples(list(torch.rand(8, 1, 8))),
        score=lambda one: one(far).abs().max(),
        metrics="speed",
        **QUICK,
    )
    assert found.scores["int8"].value < found.scores["float"].value / 10  # it clips what lies beyond the samples


def test_a_model_with_nothing_to_quantize_says_so():
    with pytest.warns(bl.BenchmarkWarning):
        result = bl.benchmark(
            nn.ReLU(), torch.ones(2), metrics="speed", backend=bl.OnnxRuntime(quantize="static_int8"), **QUICK
        )
    assert result.speed["cpu"].status == "unsupported"


@pytest.mark.filterwarnings("ignore::benchmark_lib.BenchmarkWarning")
@pytest.mark.parametrize(
    "options", [{"backend": "openvino", "precision": "bf16"}, {"backend": bl.OpenVino(precision="bf16")}]
)
def test_openvino_runs_in_bf16_or_refuses(options):
    pytest.importorskip("openvino")
    speed = bl.benchmark(nn.Linear(64, 64), torch.ones(8, 64), metrics="speed", **options, **QUICK).speed["cpu"]
    if "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        assert speed.matches_eager and any("1 in bf16" in note for note in speed.notes)
    else:
        assert speed.status == "unsupported"


def test_the_loader_refuses_bf16_where_openvino_would_fall_back(study):
    pytest.importorskip("openvino")
    if "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("this processor has bf16")
    with pytest.raises(ExportError):
        OpenVinoLoader(str(study[2]), precision="bf16")


def test_named_dimensions_stay_free(study):
    model, images, *_ = study
    artifact = bl.OnnxRuntime(dynamic={"x": [0, -2, -1]}).prepare(model, [bl.Inputs(images[0])], CPU)
    other = torch.rand(5, 3, 12, 20)
    torch.testing.assert_close(artifact(other), model(other))


def test_a_dimension_that_cannot_stay_free_is_refused():
    with pytest.raises(bl.BenchmarkError):
        bl.OnnxRuntime(dynamic={"input": [1]}).prepare(nn.Linear(4, 2), [bl.Inputs(torch.ones(2, 4))], CPU)


@pytest.mark.parametrize("dynamic", [{"image": [0]}, {"x": [4]}])
def test_a_wrong_name_or_dimension_raises_before_anything_runs(study, dynamic):
    model, images, *_ = study
    with pytest.raises(ValueError, match="x"):
        bl.benchmark(model, images[0], backend=bl.OpenVino(dynamic=dynamic))
    with pytest.raises(ValueError, match="x"):
        bl.tune(model, images[0], dynamic=dynamic)


@pytest.mark.parametrize("shape", [(4, 32), (2, 4, 32)])
def test_linear_layers_of_a_fixed_shape_run_in_integers_also_from_an_old_opset(shape, tmp_path):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 8))
    x = torch.randn(17, *shape, generator=torch.Generator().manual_seed(0))
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    write_onnx(ByName(model.requires_grad_(False), ["input"]), {"input": x[0]}, None, str(source))
    old = onnx.load(source)
    old.opset_import[0].version = 11
    del old.graph.value_info[:]
    onnx.save(old, source)
    to_static_int8(str(source), str(path), calibrate(Graph(old), [{"input": one.numpy()} for one in x[:-1]]))
    (found,) = OnnxLoader(str(path)).bind({"input": x[-1].numpy()})()
    assert onnxruntime_precisions(path) == Counter(int8=3)
    assert (torch.as_tensor(found) - model(x[-1])).norm() < 0.05 * model(x[-1]).norm()


def test_a_rare_sample_that_is_clipped_is_named():
    torch.manual_seed(0)
    samples = list(torch.randn(40, 2, 8))
    samples[17] *= 100
    backend = bl.OnnxRuntime(quantize="static_int8")
    speed = bl.benchmark(nn.Linear(8, 8), bl.Samples(samples), metrics="speed", backend=backend, **QUICK).speed["cpu"]
    assert not speed.matches_eager and any("sample 17" in note for note in speed.notes)
