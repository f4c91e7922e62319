"""The backends that write a file, and files as models."""

import json
import math
import os
import sys

import pytest
import torch
from helpers import QUICK, mlp, quick_benchmark, with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.cli.commands import main
from benchmark_lib.runtimes import backend as base

pytest.importorskip("onnxruntime"), pytest.importorskip("openvino")
X = torch.ones(2, 16)
BACKENDS = {"model.onnx": bl.OnnxRuntime, "model.xml": bl.OpenVino}


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, tokens, mask):
        return {"logits": self.body((tokens * mask[..., None]).sum(1))}


def varying():
    sizes = [(1, 1), (3, 5), (2, 7), (1, 4)]
    return bl.Samples({"tokens": torch.rand(*size, 16), "mask": torch.ones(size)} for size in sizes)


@pytest.mark.parametrize("name", BACKENDS)
def test_one_export_takes_every_shape_and_the_file_is_kept(name, tmp_path):
    model, path = Masked(), tmp_path / name
    result, warned = quick_benchmark(model, varying(), backend=BACKENDS[name](keep=path), steps=4, isolate=False)
    memory = result.memory["cpu"]
    assert (warned, result.speed["cpu"].matches_eager, len(result.by_shape())) == ([], True, 4)
    assert (
        math.isnan(memory.peak_mib)
        and "process_peak_growth_mib" in memory.reason
        and memory.process_peak_growth_mib >= 0
    )
    assert sorted(os.listdir(tmp_path)) == ["model.bin"] * (name == "model.xml") + [name]
    if name == "model.onnx":
        found = bl.compare({"torch": model, "file": path}, varying(), devices="cpu", strict=True, **QUICK)
        file = found.results["file"]
        assert found.agreement["file"].agrees and file.size.disk_bytes == path.stat().st_size
        assert math.isnan(file.compute.macs) and file.compute.reason and file.speed["cpu"].p50_ms > 0
        assert file.size.num_params == 340


def test_int8_and_a_score_that_uses_attributes_and_another_batch_size(tmp_path):
    model, inputs = mlp(256), torch.randn(9, 256)

    def score(shipped):
        assert isinstance(shipped, nn.Sequential) and shipped[0].in_features == 256
        return torch.cat([shipped.eval()(batch) for batch in inputs.split(4)])[:, 0]

    int8 = bl.Candidate(model, backend=bl.OnnxRuntime(quantize="int8", keep=tmp_path / "int8.onnx"))
    candidates = {"float": model, "onnx": bl.Candidate(model, backend="onnxruntime"), "int8": int8}
    found = bl.compare(candidates, inputs[:2], metrics="speed", devices="cpu", score=score, isolate=False, **QUICK)
    plain, onnx, rounded = (torch.tensor(own.per_example) for own in found.scores.values())
    assert (onnx - plain).abs().max() < 1e-5 < (rounded - plain).abs().max() < 0.05
    assert bl.measure_size(tmp_path / "int8.onnx", isolate=False).bytes_by_dtype["int8"] >= 256 * 256
    with pytest.raises(bl.BenchmarkError, match="invalid dimensions"):  # it is the file that was timed, not the score's
        bl.measure_speed(tmp_path / "int8.onnx", inputs, isolate=False, **QUICK)


def test_files_from_elsewhere_in_python_and_on_the_command_line(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    torch.onnx.export(mlp().eval(), (X,), "net.onnx", input_names=["features.1"], external_data=True, verbose=False)
    torch.export.save(torch.export.export(mlp(), (X,)), "net.pt2")
    candidates = {
        "torch": mlp(),
        "onnx": "net.onnx",
        "exported": "net.pt2",
        "ov": bl.Candidate("net.onnx", backend="openvino"),
    }
    found = bl.compare(candidates, X, metrics=("size", "compute", "speed"), devices="cpu", isolate=False, **QUICK)
    frame = found.to_dataframe()
    assert frame["agrees"].all() and set(frame["size_num_params"]) == {340} and frame["compute_macs"][2] == 640
    sizes = [os.path.getsize("net.onnx") + os.path.getsize("net.onnx.data"), os.path.getsize("net.pt2")]
    assert frame["size_disk_bytes"][1:3].tolist() == sizes
    capfd.readouterr()
    assert main("run net.onnx -i features.1=2x16 --steps 3 -d cpu --json".split()) == 0
    assert json.loads(capfd.readouterr().out)["result"]["setup"]["backend"] == "onnxruntime"
    assert (
        "takes the inputs ['features.1']"
        in quick_benchmark("net.onnx", (X, X + 1), metrics="speed", isolate=False)[1][0]
    )


@pytest.mark.parametrize(
    ("name", "options", "error", "says"),
    [
        ("missing.onnx", {}, ValueError, "no file"),
        ("junk.pt2", {}, ValueError, "not a whole archive"),
        ("junk.pth", {}, TypeError, "an .onnx or .pt2 file"),
        ("junk.onnx", {"backend": "compile"}, ValueError, "cannot run junk.onnx"),
        ("junk.onnx", {"strict": True}, bl.BenchmarkError, "(?i)protobuf|pars"),
    ],
)
def test_a_bad_file_names_the_cause(name, options, error, says, tmp_path):
    for junk in ("junk.pt2", "junk.onnx"):
        (tmp_path / junk).write_text("junk")
    with pytest.raises(error, match=says):
        bl.benchmark(tmp_path / name, X, devices="cpu", isolate=False, **options)


def test_samples_that_differ_in_more_than_size_cannot_be_exported():
    data = bl.Samples([(X, 1), (X, 2)])
    speed = quick_benchmark(torch.add, data, backend="onnxruntime", metrics="speed", isolate=False)[0].speed["cpu"]
    assert speed.status == "unsupported" and "Sample 1" in speed.reason


@pytest.mark.parametrize(("backend", "says"), [("openvino", "`openvino`"), ("aot_inductor", "C++"), ("compile", "C++")])
def test_a_missing_package_or_compiler_is_unavailable(backend, says, monkeypatch):
    monkeypatch.setattr(base, "find_spec", lambda name: None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    result, warned = with_warnings(bl.benchmark, mlp(), X, metrics="speed", devices="cpu", backend=backend)
    assert result.speed["cpu"].status == "unavailable" and says in warned[0]


@pytest.mark.parametrize("isolate", [True, False])
def test_no_runtime_uses_the_network_or_writes_to_the_home_folder(isolate, run_script, tmp_path):
    (site := tmp_path / "site").mkdir(), (home := tmp_path / "home").mkdir()
    (site / "sitecustomize.py").write_text(f"""
import sys
def no_network(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.gethostbyname", "urllib.Request"):
        open("{tmp_path}/network", "a").write(event)
        raise OSError("no network")
sys.addaudithook(no_network)
""")
    # OpenVINO would also stay silent where CI is set.
    environment = {key: value for key, value in os.environ.items() if key != "CI" and "TELEMETRY" not in key}
    run_script(
        f"""
        import torch, benchmark_lib as bl
        for backend in ("openvino", bl.OnnxRuntime(quantize="int8")):
            bl.measure_speed(torch.nn.Linear(4, 4), torch.ones(1, 4), backend=backend, steps=2, isolate={isolate})
        """,
        env=environment | {"HOME": str(home), "PYTHONPATH": os.pathsep.join([str(site), *sys.path[1:]])},
    )
    assert not (tmp_path / "network").exists() and os.listdir(home) == []
